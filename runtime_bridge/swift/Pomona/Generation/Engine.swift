// A handle to the C++ generation engine.

import Foundation
internal import PomonaNative

/// A model with its tokenizer and a KV cache. Its calls take turns on its queue.
final class Engine: Sendable {
  nonisolated(unsafe) let pointer: OpaquePointer  // Any thread may use it.
  let queue: DispatchQueue
  let model: NativeModel  // It has to outlive the engine.

  convenience init(_ model: NativeModel, name: String, tokenizer: (any Tokenizer)?) throws {
    try self.init(model, queue: .modelQueue()) { created in
      guard var table = tokenizer.map(PomonaTokenizer.init) else {
        return pomona_engine_create(model.pointer, name, nil, created)
      }
      return pomona_engine_create(model.pointer, name, &table, created)
    }
  }

  private init(_ model: NativeModel, queue: DispatchQueue, create: Creator<OpaquePointer>) throws {
    pointer = try take(create)!
    (self.model, self.queue) = (model, queue)
  }

  deinit { pomona_engine_free(pointer) }

  /// Another engine on the same weights, with a KV cache of its own.
  func fork(queue: DispatchQueue = .modelQueue()) throws -> Engine {
    try Engine(model, queue: queue) { pomona_engine_fork(pointer, $0) }
  }

  /// Starts an answer. An option that is not set comes from `defaults`.
  func generate(_ prompt: Prompt, options: GenerationOptions, defaults: GenerationOptions = .init()) throws
    -> NativeStream
  {
    let settings = options.json.members.reduce(into: defaults.json) { $0[$1.key] = $1.value }
    let draft = try (options.draft ?? defaults.draft)?.engine.get()
    let images = try prompt.images.map { try $0.native(for: self) }
    defer { withExtendedLifetime(images) {} }
    return try NativeStream(engines: [self, draft]) {
      pomona_generate_with_images(
        pointer, prompt.json.description, images.map(\.pointer), images.count, settings.description, draft?.pointer, $0)
    }
  }
}

/// A text, token ids or messages.
struct Prompt {
  let json: JSON
  var images: [ImageInput] = []
}

extension Prompt {
  init(_ messages: [Message]) { self.init(json: .array(messages.map(\.json)), images: messages.flatMap(\.images)) }
}

/// Owns a `PomonaStream`. Only `cancel` may be called off its engine's queue.
final class NativeStream: Sendable {
  nonisolated(unsafe) private let pointer: OpaquePointer
  private let engines: [Engine?]  // They keep the models alive.

  init(engines: [Engine?], open: Creator<OpaquePointer>) throws {
    pointer = try take(open)!
    self.engines = engines
  }

  deinit { pomona_stream_free(pointer) }

  func next() throws -> String? { try takeText { pomona_stream_next(pointer, $0) } }
  func result() throws -> String { try takeText { pomona_stream_result(pointer, $0) } ?? "null" }
  func cancel() { pomona_stream_cancel(pointer) }
}

extension Decodable {
  /// From the engine's JSON, whose keys are Python's.
  init(engineJSON text: String) throws {
    let decoder = JSONDecoder()
    decoder.keyDecodingStrategy = .convertFromSnakeCase
    self = try decoder.decode(Self.self, from: Data(text.utf8))
  }
}
