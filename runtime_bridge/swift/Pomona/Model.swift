// A loaded .pte.

internal import CoreAIDriver
import Foundation
internal import PomonaNative

private let registration = Result { try PomonaError.check(pomona_register_backends(coreAIDriver())) }

/// For an app that uses ExecuTorch's own `Module` or `TextRunner`. `Model` calls it, and later calls do nothing.
/// MLX is registered if the app links the product PomonaMLX.
public func registerBackends() throws { try registration.get() }

/// From here on, the random numbers of every model follow from `value`.
public func seed(_ value: UInt64) { pomona_seed(value) }

public enum Compute: String, Sendable {
  case gpu, cpu
  case neuralEngine = "neural-engine"
}

/// The methods of one .pte, which share their state. Calls on a model and its forks take turns, off the caller's thread.
public final class Model: Sendable {
  public let methods: [String]

  /// What Core AI loaded: "portable", or the architecture of a compiled bundle. Empty for MLX.
  public let assets: [String]

  nonisolated(unsafe) private let native: OpaquePointer  // Used only on the queue.
  private let queue: DispatchQueue

  /// Sidecars are looked up in `sidecarDirectory`, or else beside the file. `compute` overrides the unit that a Core AI
  /// file asks for.
  public static func load(_ url: URL, sidecarDirectory: URL? = nil, compute: Compute? = nil) async throws -> Model {
    let folder = sidecarDirectory ?? url.deletingLastPathComponent()
    if let remote = [url, folder].first(where: { !$0.isFileURL }) { throw PomonaError("\(remote) is no file URL.") }
    let queue = DispatchQueue(label: "pomona.model", qos: .userInitiated)
    return try await perform(on: queue) {
      try registerBackends()
      var loaded: OpaquePointer?
      try PomonaError.check(pomona_model_load(url.path, folder.path, compute?.rawValue ?? "", &loaded))
      return Model(loaded!, queue: queue)
    }
  }

  private init(_ native: OpaquePointer, queue: DispatchQueue) {
    self.native = native
    self.queue = queue
    methods = Outputs { pomona_model_methods(native, $0, $1) }.strings
    assets = Outputs { pomona_model_assets(native, $0, $1) }.strings
  }

  deinit { pomona_model_free(native) }

  /// Runs a method, with its inputs by the names that they had in PyTorch.
  @discardableResult
  public func run(_ method: String = "forward", inputs: [String: any Input] = [:]) async throws -> Outputs {
    try await call(method, inputs.sorted { $0.key < $1.key }.map { ($0.key, $0.value.inputValue) })
  }

  /// Runs `forward`, with its inputs in order.
  @discardableResult
  public func callAsFunction(_ inputs: any Input...) async throws -> Outputs {
    try await call("forward", inputs.map { (nil, $0.inputValue) })
  }

  /// Restores every mutated buffer, such as a KV cache, to the value that it was exported with.
  public func reset() async throws {
    try await Self.perform(on: queue) { try PomonaError.check(pomona_model_reset(self.native)) }
  }

  /// Another model on the same weights, with its own copy of the state as it is now.
  public func fork() async throws -> Model {
    try await Self.perform(on: queue) {
      var twin: OpaquePointer?
      try PomonaError.check(pomona_model_fork(self.native, &twin))
      return Model(twin!, queue: self.queue)
    }
  }

  private func call(_ method: String, _ inputs: [(name: String?, value: Value)]) async throws -> Outputs {
    try await Self.perform(on: queue) {
      let lent = LentInputs(inputs)
      defer { withExtendedLifetime(lent) {} }
      return try Outputs {
        try PomonaError.check(pomona_model_run(self.native, method, lent.values, lent.values.count, $0, $1))
      }
    }
  }

  /// The work blocks its thread, which one of Swift's pool must not do. A task that is cancelled starts none.
  private static func perform<Success: Sendable>(
    on queue: DispatchQueue, _ work: @escaping @Sendable () throws -> Success
  ) async throws -> Success {
    try Task.checkCancellation()
    return try await withCheckedThrowingContinuation { continuation in
      queue.async { continuation.resume(with: Result(catching: work)) }
    }
  }
}
