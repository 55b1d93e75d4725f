// The options of an answer.

/// The options of Python's `generate`. Nil leaves one at its default, which for sampling is the model's own setting.
public struct GenerationOptions: Sendable {
  /// The most new tokens.
  public var maxTokens: Int?
  /// 0 takes the likeliest token.
  public var temperature: Double?
  /// Samples from this many of the likeliest tokens. 0 is all of them.
  public var topK: Int?
  /// Samples from the likeliest tokens that together have this much probability.
  public var topP: Double?
  /// Leaves out tokens whose probability is under this share of the likeliest one's.
  public var minP: Double?
  /// Above 1, tokens that have occurred get less likely.
  public var repetitionPenalty: Double?
  /// Makes sampling repeatable. A seed gives the same tokens as in Python.
  public var seed: Int?
  /// The answer ends before the first of these texts.
  public var stop: [String]
  /// Whether to use speculative decoding, which is on by default.
  public var speculate: Bool?
  /// A smaller model with the same tokenizer, to propose the draft tokens.
  public var draft: Model?
  /// Fixes the length of a draft. By default it adapts to measured costs.
  public var numDraftTokens: Int?
  /// The width of beam search, for an encoder-decoder model.
  public var numBeams: Int?
  /// What to add to the logits of these token ids. `-.infinity` forbids one.
  public var logitBias: [Int: Double]
  /// Asks for each token's log probability, and for this many of the likeliest alternatives.
  public var logprobs: Int?
  /// A JSON Schema that the answer has to satisfy.
  public var schema: JSON?
  /// A regular expression that the whole answer has to match.
  public var regex: String?
  /// The functions that the model may call.
  public var tools: [Tool]
  /// Whether it has to call one. By default it decides.
  public var toolChoice: ToolChoice?
  /// An object of further variables for the chat template, such as `["enable_thinking": false]`.
  public var chatTemplateKwargs: JSON?
  /// Continues the last message, instead of starting an answer after it.
  public var continueFinalMessage: Bool?
  /// Reads special tokens in a message as such. By default they stay text, so that a user cannot open a turn.
  public var allowSpecialTokens: Bool?

  public init(
    maxTokens: Int? = nil, temperature: Double? = nil, topK: Int? = nil, topP: Double? = nil, minP: Double? = nil,
    repetitionPenalty: Double? = nil, seed: Int? = nil, stop: [String] = [], speculate: Bool? = nil,
    draft: Model? = nil, numDraftTokens: Int? = nil, numBeams: Int? = nil, logitBias: [Int: Double] = [:],
    logprobs: Int? = nil, schema: JSON? = nil, regex: String? = nil, tools: [Tool] = [], toolChoice: ToolChoice? = nil,
    chatTemplateKwargs: JSON? = nil, continueFinalMessage: Bool? = nil, allowSpecialTokens: Bool? = nil
  ) {
    self.maxTokens = maxTokens
    self.temperature = temperature
    self.topK = topK
    self.topP = topP
    self.minP = minP
    self.repetitionPenalty = repetitionPenalty
    self.seed = seed
    self.stop = stop
    self.speculate = speculate
    self.draft = draft
    self.numDraftTokens = numDraftTokens
    self.numBeams = numBeams
    self.logitBias = logitBias
    self.logprobs = logprobs
    self.schema = schema
    self.regex = regex
    self.tools = tools
    self.toolChoice = toolChoice
    self.chatTemplateKwargs = chatTemplateKwargs
    self.continueFinalMessage = continueFinalMessage
    self.allowSpecialTokens = allowSpecialTokens
  }

  /// The engine checks the values.
  var json: JSON {
    var json: JSON = [:]
    for (name, value) in [
      ("temperature", temperature), ("top_p", topP), ("min_p", minP), ("repetition_penalty", repetitionPenalty),
    ] {
      json[name] = value.map(Self.number)
    }
    for (name, value) in [
      ("max_tokens", maxTokens), ("top_k", topK), ("seed", seed), ("num_draft_tokens", numDraftTokens),
      ("num_beams", numBeams), ("logprobs", logprobs),
    ] {
      json[name] = value.map(JSON.int)
    }
    json["speculate"] = speculate.map(JSON.bool)
    json["schema"] = schema
    json["regex"] = regex.map(JSON.string)
    json["tool_choice"] = toolChoice?.json
    json["chat_template_kwargs"] = chatTemplateKwargs
    json["continue_final_message"] = continueFinalMessage.map(JSON.bool)
    json["allow_special_tokens"] = allowSpecialTokens.map(JSON.bool)
    if !tools.isEmpty { json["tools"] = .array(tools.map(\.json)) }
    if !stop.isEmpty { json["stop"] = .array(stop.map(JSON.string)) }
    if !logitBias.isEmpty {
      json["logit_bias"] = .object(logitBias.map { JSON.Member("\($0)", Self.number($1)) })
    }
    return json
  }

  /// JSON has no number for "inf", "-inf" or "nan", so the engine takes those as strings.
  private static func number(_ value: Double) -> JSON { value.isFinite ? .double(value) : .string("\(value)") }
}
