// Forwards to Apple's real runtime, which on Linux has only Python bindings: server.py, in a child process.

import Foundation
import Synchronization

enum Wire {
  struct Array: Codable, Equatable {
    let name: String
    let dtype: String
    let shape: [Int]
    let data: Data?

    init(name: String, layout: Layout) {
      (self.name, dtype, shape, data) = (name, "\(layout.scalarType)", layout.shape, layout.read())
    }
  }

  struct Request: Encodable {
    let verb: String
    let model: String
    var function: String?
    var inputs: [Array]?
    var states: [Array]?
  }

  struct Reply: Decodable {
    let error: String?
    let inputs: [Array]?
    let states: [Array]?
    let outputs: [Array]?
  }

  struct Failure: Error, CustomStringConvertible {
    let description: String
  }

  private static let server = Mutex<(requests: Pipe, replies: Pipe)?>(nil)

  static func setting(_ name: String) throws -> String {
    guard let value = ProcessInfo.processInfo.environment[name] else {
      throw Failure(description: "On Linux, Core AI is a stand-in for tests, which needs the variable \(name).")
    }
    return value
  }

  /// It ends with its input, and so with this process.
  private static func start() throws -> (requests: Pipe, replies: Pipe) {
    let (process, requests, replies) = (Process(), Pipe(), Pipe())
    process.executableURL = URL(fileURLWithPath: try setting("STAND_IN_PYTHON"))
    process.arguments = [URL(fileURLWithPath: #filePath).appending(path: "../../server.py").standardized.path]
    (process.standardInput, process.standardOutput) = (requests, replies)
    try process.run()
    return (requests, replies)
  }

  /// One line of JSON each way.
  static func send(_ request: Request) throws -> Reply {
    let line = try server.withLock { server in
      if server == nil { server = try start() }
      try server!.requests.fileHandleForWriting.write(contentsOf: JSONEncoder().encode(request) + [0x0a])
      var line = Data()
      while line.last != 0x0a {
        let piece = server!.replies.fileHandleForReading.availableData
        if piece.isEmpty { throw Failure(description: "Core AI's process has ended.") }
        line += piece
      }
      return line
    }
    let reply = try JSONDecoder().decode(Reply.self, from: line)
    if let error = reply.error { throw Failure(description: error) }
    return reply
  }
}
