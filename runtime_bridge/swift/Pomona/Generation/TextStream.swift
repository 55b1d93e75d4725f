// An answer as it is generated.

/// The pieces of an answer's text, which together make up `Generation.text`.
///
/// The model runs only as far as the stream is read, so leaving the loop stops it. Cancelling the task throws
/// `CancellationError`. A stream is one answer: a second loop carries on where the first one left off.
public struct TextStream: AsyncSequence, Sendable {
  /// One token, and what it adds. Both texts may be empty, as in the middle of a character or of a stop string.
  public struct Step: Sendable, Decodable, Equatable {
    public let token: Int
    public let text: String
    public let reasoning: String
  }

  /// The answer token by token.
  public struct Steps: AsyncSequence, AsyncIteratorProtocol, Sendable {
    fileprivate let job: Job

    public func makeAsyncIterator() -> Self { self }
    public func next() async throws -> Step? { try await job.next().map(Step.init(engineJSON:)) }
  }

  public struct AsyncIterator: AsyncIteratorProtocol, Sendable {
    fileprivate let steps: Steps

    public func next() async throws -> String? { try await steps.first { !$0.text.isEmpty }?.text }
  }

  /// The same answer with its token ids and its reasoning. Read this or the stream itself, not both.
  public let steps: Steps

  init(_ job: Job) { steps = Steps(job: job) }

  public func makeAsyncIterator() -> AsyncIterator { AsyncIterator(steps: steps) }

  /// The whole answer, once the stream has ended.
  public var result: Generation? { steps.job.result.flatMap { try? Generation(result: $0) } }

  /// Generates the rest, and gives the whole answer.
  public func finish() async throws -> Generation { try Generation(result: await steps.job.finish()) }
}
