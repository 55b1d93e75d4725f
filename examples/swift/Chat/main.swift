// A chat in the terminal. End it with Ctrl-D.
//
//   pomona export HuggingFaceTB/SmolLM2-135M-Instruct --backend mlx -o chat.pte
//   swift run -c release chat chat.pte "Answer in one sentence."

import Foundation
import Pomona

func write(_ text: String, to file: FileHandle = .standardOutput) { file.write(Data(text.utf8)) }

let arguments = CommandLine.arguments.dropFirst()
guard let path = arguments.first, arguments.count <= 2 else {
  write("Usage: chat MODEL.pte [SYSTEM_PROMPT]\n", to: .standardError)
  exit(2)
}
do {
  let chat = Chat(try await Model.load(URL(fileURLWithPath: path)), system: arguments.dropFirst().first)
  write("> ")
  while let line = readLine() {
    if !line.allSatisfy(\.isWhitespace) {
      for try await piece in chat.stream(line) { write(piece) }
      write("\n")
    }
    write("> ")
  }
  write("\n")
} catch {
  write("\(error)\n", to: .standardError)
  exit(1)
}
