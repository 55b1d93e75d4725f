// A loaded .pte.

internal import CoreAIDriver
import Foundation
internal import PomonaGrammar
internal import PomonaNative

private let registration = Result {
  pomona_use_xgrammar()
  try PomonaError.check(pomona_register_backends(coreAIDriver()))
}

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

  /// The file's tokenizer, to make the inputs of a model that `run` calls, such as a classifier.
  public let tokenizer: (any Tokenizer)?

  let name: String  // For messages.
  let engine: Result<Engine, any Error>  // Its failure matters only to the methods that need it.
  var engineQueue: DispatchQueue { (try? engine.get().queue) ?? queue }
  private let native: NativeModel
  private let queue: DispatchQueue

  /// Loads a .pte.
  ///
  /// - Parameters:
  ///   - sidecarDirectory: Where the sidecars are, if they are not beside the file.
  ///   - compute: Overrides the unit that a Core AI file asks for.
  ///   - tokenizer: Builds the tokenizer, if the file holds one. It is an error if that tokenizer does not give
  ///     Python's ids for the file's sample texts. With nil, the model takes only tensors and token ids.
  public static func load(
    _ url: URL, sidecarDirectory: URL? = nil, compute: Compute? = nil,
    tokenizer loader: TokenizerLoader? = defaultTokenizerLoader
  ) async throws -> Model {
    let folder = sidecarDirectory ?? url.deletingLastPathComponent()
    if let remote = [url, folder].first(where: { !$0.isFileURL }) { throw PomonaError("\(remote) is no file URL.") }
    let queue = DispatchQueue.modelQueue()
    return try await queue.runUnlessCancelled {
      try registerBackends()
      let native = try NativeModel { pomona_model_load(url.path, folder.path, compute?.rawValue ?? "", $0) }
      let tokenizer = try loader.flatMap { try StoredTokenizer(of: native).map($0) }
      let engine = Result { try Engine(native, name: url.path, tokenizer: tokenizer) }
      if tokenizer != nil, case .failure(let error) = engine { throw PomonaError("\(url.path): \(error)") }
      return Model(native, name: url.path, tokenizer: tokenizer, engine: engine, queue: queue)
    }
  }

  private init(
    _ native: NativeModel, name: String, tokenizer: (any Tokenizer)?, engine: Result<Engine, any Error>,
    queue: DispatchQueue
  ) {
    (self.native, self.name, self.tokenizer, self.engine, self.queue) = (native, name, tokenizer, engine, queue)
    methods = Outputs { pomona_model_methods(native.pointer, $0, $1) }.strings
    assets = Outputs { pomona_model_assets(native.pointer, $0, $1) }.strings
  }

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
    try await queue.runUnlessCancelled { try PomonaError.check(pomona_model_reset(self.native.pointer)) }
  }

  /// Another model on the same weights, with its own copy of the state as it is now.
  public func fork() async throws -> Model {
    try await queue.runUnlessCancelled { [self] in
      let forked = try NativeModel { pomona_model_fork(native.pointer, $0) }
      return Model(forked, name: name, tokenizer: tokenizer, engine: Result { try engine.get().fork() }, queue: queue)
    }
  }

  private func call(_ method: String, _ inputs: [(name: String?, value: Value)]) async throws -> Outputs {
    try await queue.runUnlessCancelled {
      let lent = LentInputs(inputs)
      defer { withExtendedLifetime(lent) {} }
      return try Outputs {
        try PomonaError.check(pomona_model_run(self.native.pointer, method, lent.values, lent.values.count, $0, $1))
      }
    }
  }
}
