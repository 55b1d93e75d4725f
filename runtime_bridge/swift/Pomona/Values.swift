// What a method takes and returns.

import Foundation
internal import PomonaNative

public struct PomonaError: Error, LocalizedError, CustomStringConvertible, Equatable {
  /// The whole message, as Python would show it.
  public let description: String
  public var errorDescription: String? { description }

  init(_ description: String) { self.description = description }

  /// Throws the message that a C function has returned, if any.
  static func check(_ message: UnsafeMutablePointer<CChar>?) throws(PomonaError) {
    guard let message else { return }
    defer { free(message) }
    throw PomonaError(String(cString: message))
  }
}

public enum Value: Sendable {
  case tensor(Tensor)
  case int(Int)
  case double(Double)
  case bool(Bool)
  case string(String)
  case null

  init(copying value: PomonaValue) {
    self =
      switch value.kind {
      case kPomonaTensor: .tensor(Tensor(copying: value.array))
      case kPomonaInt: .int(Int(value.integer))
      case kPomonaDouble: .double(value.number)
      case kPomonaBool: .bool(value.integer != 0)
      case kPomonaText: .string(String(cString: value.text))
      default: .null
      }
  }
}

/// A tensor, a number, or a constant that the model was exported with.
public protocol Input: Sendable {
  var inputValue: Value { get }
}

extension Value: Input { public var inputValue: Value { self } }
extension Tensor: Input { public var inputValue: Value { .tensor(self) } }
extension Int: Input { public var inputValue: Value { .int(self) } }
extension Double: Input { public var inputValue: Value { .double(self) } }
extension Bool: Input { public var inputValue: Value { .bool(self) } }
extension String: Input { public var inputValue: Value { .string(self) } }

/// The leaves of eager's result, in order.
public struct Outputs: Sendable {
  public internal(set) var values: [Value] = []

  /// The place of each in eager's result: "0" for a lone tensor, "logits" in a dictionary, "states.1" further down.
  public internal(set) var names: [String] = []

  /// The new value of each input that eager changes in place, by its name.
  public internal(set) var changedInputs: [String: Tensor] = [:]

  public func tensor(_ index: Int = 0) throws(PomonaError) -> Tensor {
    guard values.indices.contains(index), case .tensor(let tensor) = values[index] else {
      throw PomonaError("Output \(index) is no tensor, or does not exist: there are \(values.count).")
    }
    return tensor
  }

  public func tensor(_ name: String) throws(PomonaError) -> Tensor {
    guard let index = names.firstIndex(of: name) else {
      throw PomonaError("There is no output '\(name)'. There are: \(names.joined(separator: ", ")).")
    }
    return try tensor(index)
  }

  /// All that a C function gives to the receiver.
  init<Failure>(from give: (UnsafeMutableRawPointer, PomonaValueReceiver) throws(Failure) -> Void) throws(Failure) {
    try withUnsafeMutablePointer(to: &self) { outputs throws(Failure) in
      try give(outputs) { $0!.assumingMemoryBound(to: Outputs.self).pointee.add($1!.pointee) }
    }
  }

  var strings: [String] { values.compactMap { if case .string(let text) = $0 { text } else { nil } } }

  private mutating func add(_ given: PomonaValue) {
    let (name, value) = (given.name.map { String(cString: $0) } ?? "", Value(copying: given))
    if given.is_changed_input, case .tensor(let tensor) = value {
      changedInputs[name] = tensor
    } else {
      names.append(name)
      values.append(value)
    }
  }
}

/// Inputs as C takes them, for as long as this lives. The tensors' memory is lent.
final class LentInputs {
  private(set) var values: [PomonaValue] = []
  private let inputs: [(name: String?, value: Value)]
  private var allocations: [UnsafeMutableRawPointer] = []

  init(_ inputs: [(name: String?, value: Value)]) {
    self.inputs = inputs
    values = inputs.map { lend($0.value, as: $0.name) }
  }

  deinit { for each in allocations { each.deallocate() } }

  private func lend(_ value: Value, as name: String?) -> PomonaValue {
    var lent = PomonaValue()
    lent.name = name.map { keep($0.utf8CString) }
    switch value {
    case .null: lent.kind = kPomonaNone
    case .bool(let flag): (lent.kind, lent.integer) = (kPomonaBool, flag ? 1 : 0)
    case .int(let integer): (lent.kind, lent.integer) = (kPomonaInt, Int64(integer))
    case .double(let number): (lent.kind, lent.number) = (kPomonaDouble, number)
    case .string(let text): (lent.kind, lent.text) = (kPomonaText, keep(text.utf8CString))
    case .tensor(let tensor):
      lent.kind = kPomonaTensor
      lent.array = PomonaArray(
        dtype: keep(tensor.dtype.rawValue.utf8CString), rank: tensor.shape.count,
        shape: keep(tensor.shape.map(Int64.init)), strides: nil, data: tensor.storage.bytes.baseAddress)
    }
    return lent
  }

  private func keep<Element: BitwiseCopyable>(_ elements: some Collection<Element>) -> UnsafePointer<Element> {
    let copy = UnsafeMutableBufferPointer<Element>.allocate(capacity: elements.count + 1)
    _ = copy.initialize(fromContentsOf: elements)
    allocations.append(copy.baseAddress!)
    return UnsafePointer(copy.baseAddress!)
  }
}
