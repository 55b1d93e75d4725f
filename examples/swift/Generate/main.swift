// Continues token ids greedily. It needs no tokenizer, so it also builds with the package's traits off.
//
//   swift run generate chat.pte 20 504 3575 282

import Foundation
import Pomona

func stop(_ message: String) -> Never {
  FileHandle.standardError.write(Data("\(message)\n".utf8))
  exit(1)
}

let arguments = CommandLine.arguments
let numbers = arguments.dropFirst(2).compactMap { Int($0) }
if numbers.count < 2 || numbers.count != arguments.count - 2 { stop("Usage: generate MODEL.pte COUNT TOKEN...") }
do {
  let model = try await Model.load(URL(fileURLWithPath: arguments[1]))
  let options = GenerationOptions(maxTokens: numbers[0], temperature: 0)
  for try await step in model.stream(tokens: Array(numbers[1...]), options: options).steps { print(step.token) }
} catch {
  stop("\(error)")
}
