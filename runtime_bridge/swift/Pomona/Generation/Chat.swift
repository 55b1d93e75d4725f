// A conversation with a language model.

import Foundation
import Synchronization

/// A conversation. It has its own KV cache on the model's weights, so each turn prefills only its new tokens.
///
/// A turn joins `messages` with its first token. If it is cancelled, or its stream is dropped, the answer so far
/// stays. A turn that fails leaves `messages` as it was. Calls of `send` take turns, and a new turn cancels a stream
/// that is still open.
public final class Chat: Sendable {
  private struct State {
    var messages: [Message]
    var engine: Engine?
    var turn: Turn?  // The one that may still write to `messages`.
    weak var job: Job?
  }

  private struct Turn {
    let id: UUID
    let history: [Message]
    let added: [Message]
    var answer = ""
  }

  private let model: Model
  private let defaults: GenerationOptions
  private let queue = DispatchQueue.modelQueue()
  private let state: Mutex<State>

  /// Each of `options`, such as its tools, applies to every turn that does not set it. A model without a chat template
  /// is an error at the first turn.
  public init(_ model: Model, system: String? = nil, options: GenerationOptions = .init()) {
    (self.model, defaults) = (model, options)
    state = Mutex(State(messages: system.map { [.system($0)] } ?? []))
  }

  /// The history, which ends with the last answer. Edit it between turns, or set it to restore a saved conversation.
  public var messages: [Message] {
    get { state.withLock { $0.messages } }
    set { state.withLock { ($0.messages, $0.turn) = (newValue, nil) } }
  }

  /// Answers the user's `text`.
  @discardableResult
  public func send(_ text: String, images: [ImageInput] = [], options: GenerationOptions = .init()) async throws
    -> Generation
  {
    try await stream(text, images: images, options: options).finish()
  }

  /// Answers the user's `text`, piece by piece.
  public func stream(_ text: String, images: [ImageInput] = [], options: GenerationOptions = .init()) -> TextStream {
    stream([.user(text, images: images)], options: options)
  }

  /// Answers several new messages, such as the results of the tools that the last answer called. It runs no tool itself.
  @discardableResult
  public func send(_ added: [Message], options: GenerationOptions = .init()) async throws -> Generation {
    try await stream(added, options: options).finish()
  }

  /// Answers several new messages, piece by piece.
  public func stream(_ added: [Message], options: GenerationOptions = .init()) -> TextStream {
    let id = UUID()
    let job = Job(queue: queue) { job in
      if options.continueFinalMessage ?? self.defaults.continueFinalMessage ?? false {
        throw PomonaError("A Chat starts a new message in each turn. Give continueFinalMessage to generate.")
      }
      let engine = try self.state.withLock { $0.engine } ?? self.model.engine.get().fork(queue: self.queue)
      self.state.withLock { $0.job }?.abandon()
      let history = self.state.withLock { state in
        (state.engine, state.job, state.turn) = (engine, job, Turn(id: id, history: state.messages, added: added))
        return state.messages
      }
      return try engine.generate(Prompt(history + added), options: options, defaults: self.defaults)
    } observe: { event in
      try self.record(event, ofTurn: id)
    }
    return TextStream(job)
  }

  private func record(_ event: Job.Event, ofTurn id: UUID) throws {
    try state.withLock { state in
      guard var turn = state.turn, turn.id == id else { return }
      switch event {
      case .step(let step):
        turn.answer += try TextStream.Step(engineJSON: step).text
        (state.messages, state.turn) = (turn.history + turn.added + [.assistant(turn.answer)], turn)
      case .ended(let result): state.messages = turn.history + turn.added + [try Generation(result: result).message]
      case .failed: state.messages = turn.history
      }
    }
  }
}
