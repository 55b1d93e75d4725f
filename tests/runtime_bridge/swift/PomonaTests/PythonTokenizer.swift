// A tokenizer for tests, which forwards to tokenizer_server.py.

import Pomona
import PythonProcess

struct PythonTokenizer: Tokenizer {
  private struct Request: Encodable {
    let verb: String
    var handle: Int?
    var text: String?
    var special: Bool?
    var ids: [Int]?
    var variables: String?
  }

  private static let server = PythonProcess(script: "tokenizer_server.py")
  private let handle: Int
  private let template: String?

  init(_ stored: StoredTokenizer) throws {
    handle = try Self.server.call(Request(verb: "load", text: stored.definition)).0
    template = stored.chatTemplate
  }

  func encode(_ text: String, addSpecialTokens: Bool) throws -> [Int] {
    try Self.server.call(Request(verb: "encode", handle: handle, text: text, special: addSpecialTokens)).0
  }

  func decode(_ tokens: [Int]) throws -> String {
    try Self.server.call(Request(verb: "decode", handle: handle, ids: tokens)).0
  }

  func renderChatTemplate(variables: JSON) throws -> String {
    try Self.server.call(Request(verb: "render", text: template, variables: variables.description)).0
  }
}

/// With the trait `Transformers` on, the same tests run on swift-transformers.
let testTokenizer: TokenizerLoader = defaultTokenizerLoader ?? { try PythonTokenizer($0) }
