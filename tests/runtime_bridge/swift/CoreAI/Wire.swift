// Forwards to Apple's real runtime, which on Linux has only Python bindings: coreai_server.py, in a child process.

import Foundation
internal import PythonProcess

enum Wire {
  struct Array: Codable, Equatable {
    let name: String
    let dtype: String
    let shape: [Int]

    init(name: String, layout: Layout) { (self.name, dtype, shape) = (name, "\(layout.scalarType)", layout.shape) }
  }

  struct Request: Encodable {
    let verb: String
    let model: String
    var function: String?
    var inputs: [Array]?
    var states: [Array]?
  }

  struct Reply: Decodable {
    let inputs: [Array]?
    let states: [Array]?
    let outputs: [Array]?
  }

  static let server = PythonProcess(script: "coreai_server.py")

  static func send(_ request: Request) throws -> Reply { try server.call(request).0 }
}
