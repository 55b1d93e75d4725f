// The files and Python's results that text_cases.py has written.

import Foundation
import Pomona
import Testing

func saved<Value: Decodable>(_ name: String) -> Value {
  let decoder = JSONDecoder()
  decoder.keyDecodingStrategy = .convertFromSnakeCase
  return try! decoder.decode(Value.self, from: Data(contentsOf: folder.appending(path: name)))
}

/// Python's `Generation`.
struct Answer: Decodable {
  let text: String
  let tokens: [Int]
  let promptTokens, reusedTokens, passes: Int
  let stoppedBy: Generation.StopReason
  let logprobs: [Double]?

  func expect(_ actual: Generation, _ comment: Comment? = nil) {
    #expect(actual.tokens == tokens, comment)
    #expect(Array(actual.text.utf8) == Array(text.utf8))
    #expect(actual.promptTokens == promptTokens)
    #expect(actual.stoppedBy == stoppedBy)
    #expect(actual.logprobs?.count == logprobs?.count)
    #expect(zip(actual.logprobs ?? [], logprobs ?? []).allSatisfy { abs($0 - $1) < 1e-3 })
  }
}

struct TextCase: Decodable, CustomTestStringConvertible {
  let file: String
  let answers: [String: Answer]?
  let turns: [Answer]?
  let heard: Transcription?
  let embeddings: [[Float]]?

  struct All: Decodable {
    let prompts, texts: [String]
    let cases: [TextCase]
  }

  static let all: All = saved("text.json")

  static func named(_ names: String...) -> [TextCase] { all.cases.filter { names.contains(where: $0.file.hasPrefix) } }

  var testDescription: String { file }
  var url: URL { folder.appending(path: file) }

  func load() async throws -> Model { try await Model.load(url, tokenizer: testTokenizer) }

  func samples() throws -> [Float] {
    let bytes = try Data(contentsOf: url.deletingPathExtension().appendingPathExtension("samples"))
    return try Tensor(bytes: bytes, dtype: .float32, shape: [bytes.count / 4]).floats()
  }
}

let prompts = TextCase.all.prompts

/// Those of text_cases.py.
let greedy = GenerationOptions(maxTokens: 12, temperature: 0, speculate: false)
let namedOptions = [
  "greedy": greedy,
  "sampled": GenerationOptions(maxTokens: 12, temperature: 0.9, topK: 40, topP: 0.95, minP: 0.01, seed: 7),
  "steered": GenerationOptions(maxTokens: 6, temperature: 0, repetitionPenalty: 1.5, logitBias: [70: 4], logprobs: 2),
]

/// An answer of one letter over and over, which no stop token ends.
let endless = GenerationOptions(maxTokens: 400, temperature: 0, speculate: false, logitBias: [70: 100])
