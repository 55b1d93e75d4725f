// A dense tensor that never changes, so that any task may share it.

import Foundation
internal import PomonaNative

/// Named as torch names them.
public enum DType: String, Sendable, CaseIterable, Codable {
  case bool, uint8, int8, uint16, int16, uint32, int32, uint64, int64
  case float16, bfloat16, float32, float64, complex64, complex128

  /// The bytes of one element.
  public var size: Int {
    switch self {
    case .bool, .uint8, .int8: 1
    case .uint16, .int16, .float16, .bfloat16: 2
    case .uint32, .int32, .float32: 4
    case .uint64, .int64, .float64, .complex64: 8
    case .complex128: 16
    }
  }
}

public protocol TensorScalar: BitwiseCopyable {
  static var dtype: DType { get }
}

extension Bool: TensorScalar { public static var dtype: DType { .bool } }
extension UInt8: TensorScalar { public static var dtype: DType { .uint8 } }
extension Int8: TensorScalar { public static var dtype: DType { .int8 } }
extension Int16: TensorScalar { public static var dtype: DType { .int16 } }
extension Int32: TensorScalar { public static var dtype: DType { .int32 } }
extension Int64: TensorScalar { public static var dtype: DType { .int64 } }
extension Int: TensorScalar { public static var dtype: DType { .int64 } }
extension Float16: TensorScalar { public static var dtype: DType { .float16 } }
extension Float: TensorScalar { public static var dtype: DType { .float32 } }
extension Double: TensorScalar { public static var dtype: DType { .float64 } }

public struct Tensor: Sendable {
  public let dtype: DType
  public let shape: [Int]
  let storage: Storage

  final class Storage: @unchecked Sendable {  // It is written only as its tensor is made.
    let bytes: UnsafeMutableRawBufferPointer

    init(count: Int) { bytes = .allocate(byteCount: count, alignment: 16) }
    deinit { bytes.deallocate() }
  }

  /// A vector.
  public init<Scalar: TensorScalar>(_ scalars: [Scalar]) {
    let storage = Storage(count: scalars.count * Scalar.dtype.size)
    scalars.withUnsafeBytes { storage.bytes.copyMemory(from: $0) }
    (dtype, shape, self.storage) = (Scalar.dtype, [scalars.count], storage)
  }

  /// The last axis varies fastest.
  public init<Scalar: TensorScalar>(_ scalars: [Scalar], shape: [Int]) throws(PomonaError) {
    try self.init(Tensor(scalars).storage, dtype: Scalar.dtype, shape: shape)
  }

  /// For any dtype, also one that Swift has no type for.
  public init(bytes: Data, dtype: DType, shape: [Int]) throws(PomonaError) {
    let storage = Storage(count: bytes.count)
    bytes.withUnsafeBytes { storage.bytes.copyMemory(from: $0) }
    try self.init(storage, dtype: dtype, shape: shape)
  }

  private init(_ storage: Storage, dtype: DType, shape: [Int]) throws(PomonaError) {
    let needed = shape.reduce(Double(dtype.size)) { $0 * Double($1) }
    guard shape.allSatisfy({ $0 >= 0 }), needed == Double(storage.bytes.count) else {
      throw PomonaError("\(storage.bytes.count) bytes do not make a tensor of \(dtype)\(shape).")
    }
    (self.dtype, self.shape, self.storage) = (dtype, shape, storage)
  }

  init(copying array: PomonaArray) {
    dtype = DType(rawValue: String(cString: array.dtype))!
    shape = (0..<array.rank).map { Int(array.shape[$0]) }
    storage = Storage(count: shape.reduce(dtype.size, *))
    var dense = array
    (dense.strides, dense.data) = (nil, storage.bytes.baseAddress)
    pomona_copy([array], &dense)
  }

  public var bytes: Data { withExtendedLifetime(storage) { Data(storage.bytes) } }

  /// The elements, which have to be of this type.
  public func scalars<Scalar: TensorScalar>(as type: Scalar.Type = Scalar.self) throws(PomonaError) -> [Scalar] {
    guard Scalar.dtype == dtype else { throw PomonaError("The tensor is \(dtype), not \(Scalar.dtype).") }
    return elements(as: type)
  }

  /// The elements of a tensor of any floating-point dtype.
  public func floats() throws(PomonaError) -> [Float] {
    switch dtype {
    case .float16: elements(as: Float16.self).map(Float.init)
    case .bfloat16: elements(as: UInt16.self).map { Float(bitPattern: UInt32($0) << 16) }
    case .float64: elements(as: Double.self).map(Float.init)
    default: try scalars(as: Float.self)
    }
  }

  private func elements<Element: BitwiseCopyable>(as type: Element.Type) -> [Element] {
    withExtendedLifetime(storage) { storage.bytes.withMemoryRebound(to: type) { Array($0) } }
  }
}
