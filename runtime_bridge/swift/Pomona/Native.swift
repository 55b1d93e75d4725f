// How Swift calls the C interface: off the task's thread, with messages as errors.

import Foundation
internal import PomonaNative

/// Owns a `PomonaModel`.
final class NativeModel: Sendable {
  nonisolated(unsafe) let pointer: OpaquePointer  // Each C function takes the model's lock.

  init(_ create: Creator<OpaquePointer>) throws { pointer = try take(create)! }
  deinit { pomona_model_free(pointer) }
}

/// A C function that writes a result, or else returns a message.
typealias Creator<Result> = (UnsafeMutablePointer<Result?>) -> UnsafeMutablePointer<CChar>?

func take<Result>(_ create: Creator<Result>) throws(PomonaError) -> Result? {
  var result: Result?
  try PomonaError.check(create(&result))
  return result
}

func takeText(_ create: Creator<UnsafeMutablePointer<CChar>>) throws(PomonaError) -> String? {
  guard let text = try take(create) else { return nil }
  defer { free(text) }
  return String(cString: text)
}

extension DispatchQueue {
  static func modelQueue() -> DispatchQueue {
    DispatchQueue(label: "pomona.model", qos: .userInitiated, autoreleaseFrequency: .workItem)
  }

  /// For work that blocks its thread, which one of Swift's pool must not do.
  func run<Success: Sendable>(_ work: @escaping @Sendable () throws -> Success) async throws -> Success {
    try await withCheckedThrowingContinuation { continuation in
      async { continuation.resume(with: Result(catching: work)) }
    }
  }

  /// As `run`, but a task that is cancelled starts nothing.
  func runUnlessCancelled<Success: Sendable>(_ work: @escaping @Sendable () throws -> Success) async throws -> Success {
    try Task.checkCancellation()
    return try await run(work)
  }
}
