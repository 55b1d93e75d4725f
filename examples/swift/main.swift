// Continues a list of token ids with an exported language model, greedily, with no Python in the process.
//
//   make swift && swift run generate chat.pte 20 504 3575 282

import Foundation
import Pomona

/// The integers that a constant method of the file gives, if it has that method.
func constants(_ method: String, of model: Model) async throws -> [Int] {
  guard model.methods.contains(method) else { return [] }
  return try await model.run(method).values.compactMap { if case .int(let number) = $0 { number } else { nil } }
}

func generate(from file: URL, prompt: [Int], count: Int) async throws {
  let model = try await Model.load(file)
  let stops = try await constants("get_eos_ids", of: model)
  // Few lengths, because Core AI specializes for each new shape. A file for the Neural Engine has just these.
  let longest = try await constants("get_max_seq_len", of: model).first ?? 1
  let lengths = [64, 8].filter { $0 <= longest }
  var (tokens, read) = (prompt, 0)
  while tokens.count - prompt.count < count {
    let positions = read..<read + (lengths.first { $0 <= tokens.count - read } ?? 1)
    let outputs = try await model.run(inputs: [
      "input_ids": Tensor(Array(tokens[positions]), shape: [1, positions.count]),
      "cache_position": Tensor(Array(positions)),
    ])
    read = positions.upperBound
    if read < tokens.count { continue }
    let logits = try outputs.tensor().floats()
    let next = logits.indices.max { logits[$0] < logits[$1] }!
    if stops.contains(next) { return }
    tokens.append(next)
    print(next)
  }
}

func stop(_ message: String) -> Never {
  FileHandle.standardError.write(Data("\(message)\n".utf8))
  exit(1)
}

let arguments = CommandLine.arguments
let numbers = arguments.dropFirst(2).compactMap { Int($0) }
if numbers.count < 2 || numbers.count != arguments.count - 2 { stop("Usage: generate MODEL.pte COUNT TOKEN...") }
do {
  try await generate(from: URL(fileURLWithPath: arguments[1]), prompt: Array(numbers[1...]), count: numbers[0])
} catch {
  stop("\(error)")
}
