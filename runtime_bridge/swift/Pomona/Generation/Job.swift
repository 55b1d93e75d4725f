// Runs one of the engine's streams for a Swift task, with cancellation.

import Foundation
import Synchronization

/// An answer or a transcription. It starts with its first step, and runs on `queue`. Steps and results are JSON.
final class Job: Sendable {
  enum Event {
    case step(String)
    case ended(result: String)
    case failed
  }

  private struct State {
    var stream: NativeStream?
    var isCancelled = false
    var outcome: Result<String, any Error>?
  }

  private let queue: DispatchQueue
  private let open: @Sendable (Job) throws -> NativeStream
  private let observe: @Sendable (Event) throws -> Void
  private let state = Mutex(State())

  init(
    queue: DispatchQueue, open: @escaping @Sendable (Job) throws -> NativeStream,
    observe: @escaping @Sendable (Event) throws -> Void = { _ in }
  ) {
    (self.queue, self.open, self.observe) = (queue, open, observe)
  }

  deinit {
    // Freeing a stream may wait for the GPU, and has to come before the next job looks for a free KV cache.
    if let stream = state.withLock({ $0.stream.take() }) { queue.async { withExtendedLifetime(stream) {} } }
  }

  /// Nil unless the job has ended by itself.
  var result: String? { state.withLock { try? $0.outcome?.get() } }

  /// The next step, or nil at the end.
  func next() async throws -> String? { try await cancellably { try self.step() } }

  /// Runs to the end without leaving the queue, and gives the result.
  func finish() async throws -> String {
    try await cancellably {
      while try self.step() != nil {}
      return self.result!
    }
  }

  /// Cancels the job and frees its KV cache at once. Call it on the queue.
  func abandon() { end(with: .failure(CancellationError())) }

  private func cancellably<Success: Sendable>(_ work: @escaping @Sendable () throws -> Success) async throws -> Success
  {
    try await withTaskCancellationHandler {
      try await queue.run(work)
    } onCancel: {
      state.withLock {
        $0.isCancelled = true
        $0.stream?.cancel()
      }
    }
  }

  private func step() throws -> String? {
    if let outcome = state.withLock({ $0.outcome }) { return try outcome.map { _ in nil }.get() }
    do {
      let stream = try started()
      if let step = try stream.next() {
        try observe(.step(step))
        return step
      }
      try checkCancellation()
      let result = try stream.result()
      try observe(.ended(result: result))
      end(with: .success(result))
      return nil
    } catch {
      if !(error is CancellationError) { try? observe(.failed) }
      end(with: .failure(error))
      throw error
    }
  }

  private func started() throws -> NativeStream {
    try checkCancellation()
    if let stream = state.withLock({ $0.stream }) { return stream }
    let stream = try open(self)
    state.withLock { $0.stream = stream }
    try checkCancellation()
    return stream
  }

  private func checkCancellation() throws {
    if state.withLock({ $0.isCancelled }) { throw CancellationError() }
  }

  private func end(with outcome: Result<String, any Error>) {
    // The stream is freed outside the lock, so that a task that cancels does not wait for the GPU.
    _ = state.withLock { state in
      state.outcome = state.outcome ?? outcome
      return state.stream.take()
    }
  }
}
