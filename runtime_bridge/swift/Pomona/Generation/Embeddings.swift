// Texts to vectors with a sentence-embedding model.

import Foundation
internal import PomonaNative

extension Model {
  /// One embedding for each text. Texts are truncated to the model's limit, and run in batches.
  ///
  /// - Parameters:
  ///   - promptName: One of the model's own prompts, such as "query", to put before each text.
  ///   - prompt: A text to put there instead.
  public func embed(_ texts: [String], promptName: String? = nil, prompt: String? = nil) async throws -> [[Float]] {
    var options: JSON = [:]
    options["prompt_name"] = promptName.map(JSON.string)
    options["prompt"] = prompt.map(JSON.string)
    var embeddings: [[Float]] = []
    let textsPerCall = 256  // A cancelled task stops between calls.
    for start in stride(from: 0, to: texts.count, by: textsPerCall) {
      embeddings += try await engineQueue.runUnlessCancelled { [options] in
        try self.engine.get().embed(texts[start...].prefix(textsPerCall), options: options)
      }
    }
    return embeddings
  }
}

extension Engine {
  fileprivate func embed(_ texts: ArraySlice<String>, options: JSON) throws -> [[Float]] {
    var width = 0
    let list = JSON.array(texts.map(JSON.string))
    let rows = try take { pomona_embed(pointer, list.description, options.description, $0, &width) }
    defer { free(rows) }
    return (0..<texts.count).map { Array(UnsafeBufferPointer(start: rows?.advanced(by: $0 * width), count: width)) }
  }
}
