// The Swift side of on_mlx/mlx_swift.py. For each line of input it generates an answer, and prints its tokens.

import Foundation
import Pomona

struct Request: Decodable {
  let prompt: [Int]
  let count: Int
  let speculate: Bool
  let streams: Bool
}

let model = try await Model.load(URL(fileURLWithPath: CommandLine.arguments[1]))
while let line = readLine() {
  let request = try JSONDecoder().decode(Request.self, from: Data(line.utf8))
  let options = GenerationOptions(maxTokens: request.count, temperature: 0, speculate: request.speculate)
  let tokens =
    if request.streams {
      try await model.stream(tokens: request.prompt, options: options).steps.reduce(into: []) { $0.append($1.token) }
    } else {
      try await model.generate(tokens: request.prompt, options: options).tokens
    }
  FileHandle.standardOutput.write(Data("\(tokens)\n".utf8))
}
