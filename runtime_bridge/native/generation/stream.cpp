#include "generation/stream.h"

#include <chrono>

#include "generation/calls.h"
#include "generation/constraints/constraint.h"
#include "generation/decoding/decoder.h"
#include "generation/speech/window.h"

namespace pomona::generation {
namespace {

EncodedPrompt encoded(const Engine& engine, Prompt prompt, const Options& options) {
  const Images& images = options.images;
  if (!images.empty()) require_vision(engine);
  if (auto* messages = std::get_if<Messages>(&prompt)) {
    engine.require_chat_template();
    const bool may_forget = engine.decoding().is_recurrent || engine.decoding().ring;
    const auto& vision = engine.task().vision;
    if (!vision) return encode_chat(engine.tokenizer(), engine.stored_tokenizer(), *messages, options.chat, may_forget);
    messages->may_have_images = true;
    auto chat = encode_chat(TokenizerWithImages(engine, images), engine.stored_tokenizer(), *messages, options.chat,
                            may_forget);
    chat.tokens.insert(chat.tokens.begin(), vision->chat_prefix.begin(), vision->chat_prefix.end());
    chat.reusable_prefix += vision->chat_prefix.size();
    return chat;
  }
  if (const ChatOptions& chat = options.chat; chat.tools || chat.continued_field || chat.template_variables != "{}") {
    fail("tools, chat_template_kwargs and continue_final_message need a list of messages as the prompt.");
  }
  auto* text = std::get_if<std::string>(&prompt);
  if (text && !images.empty()) *text = with_image_texts(engine, *text, images);
  Tokens tokens = text ? encode_text(engine.tokenizer(), engine.stored_tokenizer(), *text) : std::get<Tokens>(prompt);
  return {tokens, tokens.size()};
}

void require_fit(const Engine& engine, const Tokens& tokens) {
  const size_t most = engine.task().encoding ? engine.task().encoding->length : engine.decoding().context - 1;
  if (tokens.empty() || tokens.size() > most) {
    fail("The prompt has ", tokens.size(), " tokens, and ", engine.name(), " takes from 1 to ", most, ".",
         tokens.empty() ? "" : " Export it with a larger --max-context.");
  }
  if (auto [least, largest] = std::ranges::minmax(tokens); least < 0 || largest > INT32_MAX) {
    fail("The token id ", least < 0 ? least : largest, " is out of range.");
  }
}

void require_one_window(const Speech& speech, const Samples& samples) {
  require_audio(samples);
  if (samples.size() <= speech.window) return;
  const double rate = speech.sampling_rate;
  fail("The audio has ", samples.size() / rate, " s, and one answer is for ", speech.window / rate,
       " s. Use transcribe.");
}

}  // namespace

Stream::Stream(Engine engine, Prompt prompt, Options options)
    : engine_(std::move(engine)), options_(std::move(options)) {
  validate(options_, engine_);
  if (options_.draft) options_.draft = &draft_.emplace(*options_.draft);
  const auto& encoding = engine_.task().encoding;
  auto* samples = std::get_if<Samples>(&prompt);
  if (samples && !engine_.speech()) fail(engine_.name(), " takes text or token ids, and no audio.");
  if (!samples && engine_.speech()) fail(engine_.name(), " takes audio, and no text. Use transcribe.");
  EncodedPrompt given{};
  if (samples) {
    require_one_window(*engine_.speech(), *samples);
    samples_ = std::move(*samples);
    result_.prompt_tokens = encoding->length;
  } else {
    given = encoded(engine_, prompt, options_);
    const Tokens& tokens = given.tokens;
    require_fit(engine_, tokens);
    if (engine_.task().vision) images_.emplace(engine_, tokens, std::move(options_.images));
    result_.prompt_tokens = tokens.size();
    request_ = encoding ? Request{{encoding->start_id}, 0, tokens} : Request{tokens, given.reusable_prefix};
  }
  result_.has_logprobs = options_.logprobs.has_value();
  const bool continues = !encoding && (!std::holds_alternative<Messages>(prompt) || options_.chat.continued_field);
  if (options_.is_constrained()) constrain(request_, engine_, options_, given.reasoning, !continues);
  if (!engine_.has_tokenizer()) return;
  const bool has_own_stops = !options_.stop.empty() || options_.schema || options_.regex;
  const auto& stops = has_own_stops ? options_.stop : engine_.decoding().stop_strings;
  response_.emplace(engine_.tokenizer(), engine_.stored_tokenizer(), given, continues, options_, stops);
}

Stream::~Stream() { close(); }

void Stream::start() {
  decoder_ = engine_.borrow_decoder();
  decoder_->is_cancelled = &is_cancelled_;
  decoder_->passes = 0;
  if (samples_) {
    request_ = single_window_request(engine_, *decoder_, *samples_);
  } else if (const Tokens& source = request_.source; !source.empty()) {
    const Shape shape{1, int64_t(source.size())};
    decoder_->encode({tensor_of(source, shape), tensor_of(Tokens(source.size(), 1), shape)});
  } else {
    if (images_) decoder_->show(*images_);
    result_.reused_tokens = decoder_->reusable(request_.prompt);
  }
  answer_.emplace(engine_, *decoder_, std::move(request_), options_);
}

Step Stream::step() {
  const auto since = std::chrono::steady_clock::now();
  const bool is_first = !answer_;
  if (is_first) start();
  Step step{{}, result_.tokens.emplace_back(answer_->next()).token};
  result_.passes = decoder_->passes;
  auto add = [&](const ResponseText& more) { step.text += more.text, step.reasoning += more.reasoning; };
  const bool is_stop_token = contains(engine_.decoding().stop_ids, step.token);
  if (response_ && !is_stop_token) add(response_->add(step.token));
  if (response_ && answer_->stopped_by() && !response_->has_met_stop_string()) add(response_->finish(is_stop_token));
  if (response_ && response_->has_met_stop_string()) {
    result_.stopped_by = "stop string";
  } else if (answer_->stopped_by()) {
    result_.stopped_by = answer_->stopped_by();
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - since;
  (is_first ? result_.prefill_seconds : result_.decode_seconds) += taken.count();
  return step;
}

std::optional<Step> Stream::next() {
  if (is_cancelled_) close();
  if (is_closed_) return std::nullopt;
  try {
    Step made = step();
    if (result_.stopped_by) close();
    return made;
  } catch (const Cancelled&) {
    close();
    return std::nullopt;
  } catch (...) {
    close();
    throw;
  }
}

// The decoder goes back to the engine now, so that the next answer reuses what it holds.
void Stream::close() {
  is_closed_ = true;
  answer_.reset();
  decoder_.reset();
}

Generation Stream::result() const {
  Generation result = result_;
  if (response_) {
    static_cast<ResponseText&>(result) = response_->all();
    result.content = response_->content();
    if (images_) result.content = without_image_tokens(engine_, std::move(result.content));
    result.json = response_->json();
    result.tool_calls = response_->tool_calls();
  }
  return result;
}

}  // namespace pomona::generation
