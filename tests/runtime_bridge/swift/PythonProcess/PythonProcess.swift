// Calls the functions of a Python script beside this folder, which serves them with serving.py.

import Foundation
import Synchronization

public final class PythonProcess: Sendable {
  public struct Failure: Error, CustomStringConvertible {
    public let description: String

    public init(_ description: String) { self.description = description }
  }

  private let script: String
  private let pipes = Mutex<(requests: Pipe, replies: Pipe)?>(nil)

  /// The process starts with the first call. It ends with its input, and so with this process.
  public init(script: String) { self.script = script }

  public static func setting(_ name: String) throws -> String {
    guard let value = ProcessInfo.processInfo.environment[name] else {
      throw Failure("This is a stand-in for tests, which needs the variable \(name).")
    }
    return value
  }

  /// `request` has the function's name as its `verb`, and its arguments. Large arrays travel as `buffers`.
  public func call<Reply: Decodable>(_ request: some Encodable, buffers: [Data] = []) throws -> (Reply, buffers: [Data])
  {
    let parts = try pipes.withLock { pipes in
      if pipes == nil { pipes = try start() }
      try Self.write([JSONEncoder().encode(request)] + buffers, to: pipes!.requests.fileHandleForWriting)
      let replies = pipes!.replies.fileHandleForReading
      return try (0..<Self.readCount(replies)).map { _ in try replies.read(upToCount: Self.readCount(replies)) ?? Data()
      }
    }
    if !parts[0].isEmpty { throw Failure(String(decoding: parts[0], as: UTF8.self)) }
    return (try JSONDecoder().decode(Reply.self, from: parts[1]), Array(parts[2...]))
  }

  private func start() throws -> (requests: Pipe, replies: Pipe) {
    let (process, requests, replies) = (Process(), Pipe(), Pipe())
    process.executableURL = URL(fileURLWithPath: try Self.setting("STAND_IN_PYTHON"))
    process.arguments = [URL(fileURLWithPath: #filePath).appending(path: "../../\(script)").standardized.path]
    (process.standardInput, process.standardOutput) = (requests, replies)
    try process.run()
    return (requests, replies)
  }

  private static func write(_ parts: [Data], to file: FileHandle) throws {
    func bytes(_ count: Int) -> Data { withUnsafeBytes(of: count.littleEndian) { Data($0) } }
    for data in [bytes(parts.count)] + parts.flatMap({ [bytes($0.count), $0] }) { try file.write(contentsOf: data) }
  }

  private static func readCount(_ file: FileHandle) throws -> Int {
    guard let data = try file.read(upToCount: 8), data.count == 8 else { throw Failure("Python's process has ended.") }
    return data.withUnsafeBytes { Int(littleEndian: $0.loadUnaligned(as: Int.self)) }
  }
}
