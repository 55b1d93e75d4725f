// The files, calls and results that cases.py has written.

import Foundation
import Pomona
import Testing

let folder = URL(fileURLWithPath: ProcessInfo.processInfo.environment["POMONA_SWIFT_CASES"]!)

/// A tensor, or an integer.
struct Saved: Decodable {
  let dtype: DType?
  let shape: [Int]?
  let bytes: Data?
  let number: Int?

  func tensor() throws -> Tensor { try Tensor(bytes: bytes!, dtype: dtype!, shape: shape!) }
  func input() throws -> any Input { if let number { number } else { try tensor() } }

  /// With the tolerance of tests/harness.py.
  func expect(_ actual: Tensor) throws {
    try #require(actual.dtype == dtype && actual.shape == shape)
    guard dtype == .float32 || dtype == .complex64 else { return #expect(actual.bytes == bytes) }
    let floats = { (bytes: Data) in try Tensor(bytes: bytes, dtype: .float32, shape: [bytes.count / 4]).floats() }
    let wanted = try floats(bytes!)
    let size = min(1, (wanted.reduce(0) { $0 + $1 * $1 } / Float(wanted.count)).squareRoot())
    #expect(zip(try floats(actual.bytes), wanted).allSatisfy { abs($0 - $1) <= 1e-4 * (size + abs($1)) })
  }
}

struct Call: Decodable {
  let resets: Bool
  let inputs: [String: Saved]
  let outputs: [String: Saved]
  let changed: [String: Saved]
  let error: String?  // What Python says to these inputs.

  func check(on model: Model) async throws {
    if resets { try await model.reset() }
    let inputs = try inputs.mapValues { try $0.input() }
    if let error {
      let thrown = await #expect(throws: PomonaError.self) { try await model.run(inputs: inputs) }
      return #expect(thrown?.description == error)
    }
    let results = try await model.run(inputs: inputs)
    #expect(Set(results.names) == Set(outputs.keys))
    for (name, saved) in outputs { try saved.expect(results.tensor(name)) }
    #expect(Set(results.changedInputs.keys) == Set(changed.keys))
    for (name, tensor) in results.changedInputs { try changed[name]?.expect(tensor) }
  }
}

struct Case: Decodable, CustomTestStringConvertible {
  let file: String
  let assets: [String]
  let calls: [Call]

  static let all = try! JSONDecoder().decode([Case].self, from: Data(contentsOf: folder.appending(path: "cases.json")))

  static func named(_ name: String) -> [Case] { all.filter { $0.file.hasPrefix(name) } }

  var testDescription: String { file }
  var url: URL { folder.appending(path: file) }
}
