// The generation engine in C, for Swift. Requests and results are JSON, as generation/json.h describes them.
// A function that can fail returns null, or else a message. The caller frees each message and result with free().
#pragma once

#include "model.h"

#ifdef __cplusplus
extern "C" {
#endif

// The host's build of xgrammar 0.2.9, for constrained decoding. Each function is one call of it, and returns null or
// the message of what that threw, allocated with malloc(). Several threads may use a compiler, and one a matcher.
typedef struct {
  // GrammarCompiler(TokenizerInfo(vocabulary, RAW, count, stop_ids)). Token i is the `lengths[i]` bytes at `tokens[i]`.
  char* (*make_compiler)(const char* const* tokens, const size_t* lengths, size_t count, const int32_t* stop_ids,
                         size_t stop_count, int64_t cache_bytes, void** compiler);
  // GrammarMatcher(compiler.CompileGrammar(ebnf))
  char* (*make_matcher)(void* compiler, const char* ebnf, void** matcher);
  char* (*fill_mask)(void* matcher, int32_t* mask, size_t words);     // FillNextTokenBitmask
  char* (*accept)(void* matcher, int32_t token, bool* is_accepted);   // AcceptToken
  char* (*forced_text)(void* matcher, char** bytes, size_t* length);  // FindJumpForwardString, allocated with malloc().
  void (*free_matcher)(void* matcher);
  void (*free_compiler)(void* compiler);
} PomonaGrammarLibrary;

// The host's tokenizer and Jinja libraries. Each function returns null or a message, and allocates that and its result
// with malloc(). Texts are UTF-8, and may hold null bytes. Several threads may call at once.
typedef struct {
  void* context;
  char* (*encode)(void* context, const char* text, size_t length, bool adds_special_tokens, int64_t** ids,
                  size_t* count);
  // Keeps special tokens, leaves spaces as they are, and writes U+FFFD for bytes that are not a whole character.
  char* (*decode)(void* context, const int64_t* ids, size_t count, char** text, size_t* length);
  // Renders the chat template. `variables` is a JSON object with all that the template gets, whose key order matters.
  char* (*render)(void* context, const char* variables, char** text, size_t* length);
  void (*release)(void* context);  // Called once, when nothing uses the tokenizer any more.
} PomonaTokenizer;

// For all engines of the process. Without one, an answer with a schema, a regex or tools is an error. It is copied.
void pomona_set_grammar_library(const PomonaGrammarLibrary*);

// A model with its task descriptor, its tokenizer and a KV cache of its own. Any thread may use it.
typedef struct PomonaEngine PomonaEngine;
// An answer or a transcription in progress, for one thread at a time. Its model has to outlive it, but not its engine.
typedef struct PomonaStream PomonaStream;

// An image, resized and normalized for one model and its engines. Any thread may use it.
typedef struct PomonaImage PomonaImage;

// The tokenizer that the file holds, or null: {"definition": the text of tokenizer.json, "chat_template": a text or
// null, "special_tokens": {"bos_token": "<s>", ...}, ...}.
char* pomona_stored_tokenizer(const PomonaModel*, char** json);

// `name` stands for the model in messages. With a null `tokenizer` the engine takes and gives only token ids. It is an
// error if the tokenizer does not give the ids that the file holds for some sample texts. The model has to outlive it.
char* pomona_engine_create(PomonaModel*, const char* name, const PomonaTokenizer* tokenizer, PomonaEngine** created);
// Another engine for the same model, with a KV cache of its own, as each conversation needs.
char* pomona_engine_fork(const PomonaEngine*, PomonaEngine** forked);
void pomona_engine_free(PomonaEngine*);
// {"has_chat_template": bool, "takes_images": bool, "sampling_rate": the rate of a speech model's samples, or null}
char* pomona_engine_describe(const PomonaEngine*, char** json);

// `prompt` is a text, a list of token ids or a list of messages, and `options` has those of Python's `generate`.
// For a speech model `prompt` is null, and `samples` are one window of audio. `draft` is a draft model, or null.
// Each step is {"token": id, "text": "...", "reasoning": "..."}, and the result has the fields of Python's
// `Generation`, with the "message" that a conversation appends to its history.
char* pomona_generate(PomonaEngine*, const char* prompt, const float* samples, size_t count, const char* options,
                      PomonaEngine* draft, PomonaStream** opened);
// As `pomona_generate`. `images` are all of the conversation's, one for each part {"type": "image"}, in order.
char* pomona_generate_with_images(PomonaEngine*, const char* prompt, PomonaImage* const* images, size_t count,
                                  const char* options, PomonaEngine* draft, PomonaStream** opened);
// `pixels` are upright sRGB rows from the top, and are not kept. A pixel has 3 bytes, or 4 of which the last is
// ignored.
char* pomona_image_create(const PomonaEngine*, const uint8_t* pixels, size_t width, size_t height,
                          size_t bytes_per_pixel, size_t bytes_per_row, PomonaImage** created);
// A stream keeps the images that it needs.
void pomona_image_free(PomonaImage*);
// `options` may have a "language". Each step is a segment, {"start": s, "end": s, "text": "...", "tokens": [ids]}, and
// the result is {"text": "...", "language": "en", "seconds": s, "segments": [...]}.
char* pomona_transcribe(PomonaEngine*, const float* samples, size_t count, const char* options, PomonaStream** opened);

// Blocks until there is another step. It gives null once the stream has ended, failed or been cancelled.
char* pomona_stream_next(PomonaStream*, char** step);
// What has come so far. An answer's "stopped_by" is null until it has ended by itself.
char* pomona_stream_result(const PomonaStream*, char** result);
// Any thread may call this. A `pomona_stream_next` that is under way returns after its current forward pass.
void pomona_stream_cancel(PomonaStream*);
// It may wait for one forward pass that is still queued on the GPU.
void pomona_stream_free(PomonaStream*);

// `texts` is a list, and `options` may have a "prompt_name" or a "prompt". The result has a row of `width` for each.
char* pomona_embed(PomonaEngine*, const char* texts, const char* options, float** embeddings, size_t* width);

#ifdef __cplusplus
}
#endif
