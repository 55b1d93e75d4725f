// Answers that are constrained to a JSON Schema, as the app's own types.

import Foundation

extension Generation {
  /// The answer to a `schema` as one of the app's own types. An answer that was cut short is an error.
  public func decode<Value: Decodable>(as type: Value.Type = Value.self) throws -> Value {
    guard let parsedText else {
      let why =
        stoppedBy == .stopToken ? "it has no schema, or it calls a tool" : "it was cut short by \(stoppedBy.rawValue)"
      throw PomonaError("The answer holds no \(type): \(why).")
    }
    return try JSONDecoder().decode(type, from: Data(parsedText.utf8))
  }
}

extension GenerationOptions {
  fileprivate func with(schema: JSON) -> Self {
    var options = self
    options.schema = schema
    return options
  }
}

extension Model {
  /// Answers a conversation with JSON that satisfies `schema`, and decodes it.
  public func generate<Value: Decodable>(
    _ messages: [Message], schema: JSON, as type: Value.Type = Value.self, options: GenerationOptions = .init()
  ) async throws -> Value {
    try await generate(messages, options: options.with(schema: schema)).decode(as: type)
  }
}

extension Chat {
  /// Answers the user's `text` with JSON that satisfies `schema`, and decodes it.
  public func send<Value: Decodable>(
    _ text: String, images: [ImageInput] = [], schema: JSON, as type: Value.Type = Value.self,
    options: GenerationOptions = .init()
  ) async throws -> Value {
    try await send(text, images: images, options: options.with(schema: schema)).decode(as: type)
  }
}
