// The models of the test-only module CoreAI. To specialize one is to copy it into the folder STAND_IN_SPECIALIZED.

import Foundation
internal import PythonProcess
import Synchronization

public enum ComputeUnitKind: Hashable, Sendable {
  case cpu
  case gpu
  case neuralEngine
}

public struct SpecializationOptions: Hashable, Sendable {
  public static let `default`: SpecializationOptions = .init(unit: "default")
  public static let cpuOnly: SpecializationOptions = .init(unit: "cpuOnly")
  public var expectFrequentReshapes: Bool = false
  let unit: String

  private init(unit: String) { self.unit = unit }
  public init(preferredComputeUnitKind: ComputeUnitKind) { unit = "\(preferredComputeUnitKind)" }
}

public final class AIModelCache: Sendable {
  public static let `default`: AIModelCache = .init()

  public static func deleteEntry(referencedBy bookmark: Data) throws {
    let copy = try JSONDecoder().decode([String].self, from: bookmark)[0]
    try FileManager.default.removeItem(atPath: copy)
  }

  public struct Policy: Hashable, Codable, Sendable {
    public static let `default`: AIModelCache.Policy = .init(
      purgeConditions: [.storagePressure, .sourceAssetChangedOrDeleted])
    public var purgeConditions: AIModelCache.Policy.PurgeConditions

    public init(purgeConditions: AIModelCache.Policy.PurgeConditions) { self.purgeConditions = purgeConditions }

    public struct PurgeConditions: OptionSet, Hashable, Codable, Sendable {
      public let rawValue: UInt
      public static let storagePressure: AIModelCache.Policy.PurgeConditions = .init(rawValue: 1)
      public static let sourceAssetChangedOrDeleted: AIModelCache.Policy.PurgeConditions = .init(rawValue: 2)

      public init(rawValue: UInt) { self.rawValue = rawValue }
    }
  }
}

public struct AIModel: Sendable {
  final class Remote: Sendable {
    let path: String
    let calls = Atomic(0)

    init(_ path: String) throws {
      self.path = path
      _ = try Wire.send(.init(verb: "load", model: path))
    }
  }

  /// The specialized copy, and then any other folder that it is purged with.
  private let paths: [String]
  private let remote: Remote

  private init(paths: [String]) throws {
    self.paths = paths
    remote = try Remote(paths[0])
  }

  /// The one whose bundle, from the stand-in for the compiler, loads.
  public static var deviceArchitectureName: String { "h13g" }

  @discardableResult
  public static func specialize(
    contentsOf modelURL: URL, options: SpecializationOptions = .default, cache: AIModelCache = .default,
    cachePolicy: AIModelCache.Policy = .default
  ) async throws -> AIModel {
    if modelURL.pathExtension == "aimodelc", options != .default {  // As some devices are reported to do.
      throw PythonProcess.Failure("A compiled bundle loads only with the default options.")
    }
    let name = "\(options.unit) \(options.expectFrequentReshapes ? "dynamic" : "static") \(UUID())"
    let copy = URL(fileURLWithPath: try PythonProcess.setting("STAND_IN_SPECIALIZED")).appending(path: name)
      .appendingPathExtension(modelURL.pathExtension)
    try FileManager.default.copyItem(at: modelURL, to: copy)
    let needsSource = cachePolicy.purgeConditions.contains(.sourceAssetChangedOrDeleted)
    return try AIModel(paths: needsSource ? [copy.path, modelURL.path] : [copy.path])
  }

  public var bookmarkData: Data { try! JSONEncoder().encode(paths) }

  public init?(resolvingBookmark bookmark: Data) throws {
    let paths = try JSONDecoder().decode([String].self, from: bookmark)
    guard paths.allSatisfy(FileManager.default.fileExists) else { return nil }
    try self.init(paths: paths)
  }

  public func loadFunction(named functionName: String) throws -> InferenceFunction? {
    let found = try Wire.send(.init(verb: "describe", model: remote.path, function: functionName))
    return found.inputs == nil
      ? nil : InferenceFunction(descriptor: .init(found: found), model: remote, name: functionName)
  }
}
