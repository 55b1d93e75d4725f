// An answer, and the methods of `Model` that give one.

/// A finished answer, with the fields of Python's `Generation`.
public struct Generation: Sendable, CustomStringConvertible {
  /// Why an answer ended.
  public enum StopReason: String, Sendable, Decodable {
    case stopToken = "stop token"
    case stopString = "stop string"
    case maxTokens = "max tokens"
    case endOfContext = "end of context"
  }

  /// A token with its log probability.
  public struct Candidate: Sendable, Equatable, Decodable {
    public let token: Int
    public let logprob: Double

    public init(from decoder: any Decoder) throws {
      var pair = try decoder.unkeyedContainer()
      (token, logprob) = (try pair.decode(Int.self), try pair.decode(Double?.self) ?? -.infinity)
    }
  }

  /// Without special tokens, reasoning or the stop string. It is empty if the model has no tokenizer.
  public var text: String { fields.text }
  /// What a reasoning model wrote before its answer.
  public var reasoning: String { fields.reasoning ?? "" }
  /// The new tokens, with those that stopped the answer.
  public var tokens: [Int] { fields.tokens }
  /// The length of the prompt.
  public var promptTokens: Int { fields.promptTokens }
  /// How many tokens of the prompt the KV cache already held.
  public var reusedTokens: Int { fields.reusedTokens }
  /// The number of forward passes, with those for the prompt.
  public var passes: Int { fields.passes }
  public var stoppedBy: StopReason { fields.stoppedBy }
  public var prefillTokensPerSecond: Double { fields.prefillTokensPerSecond }
  /// Nil for an answer of one token.
  public var decodeTokensPerSecond: Double? { fields.decodeTokensPerSecond }
  /// The log probability of each token, if the option `logprobs` is set.
  public var logprobs: [Double]? { fields.logprobs }
  /// The likeliest alternatives to each token, as many as the option `logprobs` says.
  public var topLogprobs: [[Candidate]]? { fields.topLogprobs }
  /// The answer to a `schema`. Nil if it was cut short.
  public var parsed: JSON? { parsedText.flatMap { try? JSON(parsing: $0) } }
  /// The tools that the model calls. They are not part of `text`.
  public let toolCalls: [ToolCall]
  /// The answer as a conversation's next message.
  public let message: Message

  /// The text.
  public var description: String { text }

  private struct Fields: Decodable {
    let text: String
    let reasoning: String?
    let tokens: [Int]
    let promptTokens, reusedTokens, passes: Int
    let stoppedBy: StopReason
    let prefillTokensPerSecond: Double
    let decodeTokensPerSecond: Double?
    let logprobs: [Double]?
    let topLogprobs: [[Candidate]]?
  }

  private let fields: Fields
  let parsedText: String?

  init(result: String) throws {
    fields = try Fields(engineJSON: result)
    let ordered = try JSON(parsing: result)
    message = Message(json: ordered["message"] ?? .null)
    toolCalls = (ordered["tool_calls"]?.elements ?? []).map(ToolCall.init)
    parsedText = ordered["json"]?.string
  }
}

// Cancelling the task stops an answer after the current forward pass, and throws `CancellationError`. These methods
// share one KV cache, so a prompt is prefilled only from where it differs from the last one.
extension Model {
  /// Continues a text as it is. For an encoder-decoder model, the text is the source.
  public func generate(_ text: String, options: GenerationOptions = .init()) async throws -> Generation {
    try await stream(text, options: options).finish()
  }

  /// Answers a conversation, which goes through the model's chat template.
  public func generate(_ messages: [Message], options: GenerationOptions = .init()) async throws -> Generation {
    try await stream(messages, options: options).finish()
  }

  /// Continues token ids. This needs no tokenizer.
  public func generate(tokens: [Int], options: GenerationOptions = .init()) async throws -> Generation {
    try await stream(tokens: tokens, options: options).finish()
  }

  /// Continues a text, piece by piece.
  public func stream(_ text: String, options: GenerationOptions = .init()) -> TextStream {
    stream(prompt: Prompt(json: .string(text)), options)
  }

  /// Answers a conversation, piece by piece.
  public func stream(_ messages: [Message], options: GenerationOptions = .init()) -> TextStream {
    stream(prompt: Prompt(messages), options)
  }

  /// Continues token ids, piece by piece. Without a tokenizer, read the stream's `steps`.
  public func stream(tokens: [Int], options: GenerationOptions = .init()) -> TextStream {
    stream(prompt: Prompt(json: .array(tokens.map(JSON.int))), options)
  }

  private func stream(prompt: Prompt, _ options: GenerationOptions) -> TextStream {
    TextStream(Job(queue: engineQueue) { _ in try self.engine.get().generate(prompt, options: options) })
  }
}
