// Constrained decoding: a logit rule that keeps an answer within its grammar, and a drafter for what that forces.
#pragma once

#include "generation/answer.h"
#include "generation/text/prompts.h"

namespace pomona::generation {

// Adds both to `request`. It compiles the grammar, so a schema that is refused shows before anything runs.
// `is_message` says that the answer is a message of its own, and does not go on from a text.
void constrain(Request& request, const Engine& engine, const Options& options, Reasoning reasoning, bool is_message);

}  // namespace pomona::generation
