// The arrays of the test-only module CoreAI. Every public declaration is one of Apple's, as interface.py checks.

import Foundation

/// What a view refers to. It owns nothing.
struct Layout {
  let start: UnsafeMutableRawPointer
  let scalarType: NDArray.ScalarType
  let shape: [Int]
  let strides: [Int]

  static func denseStrides(_ shape: [Int]) -> [Int] { shape.indices.map { shape[($0 + 1)...].reduce(1, *) } }

  private static func copy(
    _ source: Layout, to target: Layout, axis: Int = 0, offsets: (source: Int, target: Int) = (0, 0), size: Int
  ) {
    guard axis < source.shape.count else {
      return (target.start + offsets.target * size).copyMemory(
        from: source.start + offsets.source * size, byteCount: size)
    }
    for index in 0..<source.shape[axis] {
      let next = (offsets.source + index * source.strides[axis], offsets.target + index * target.strides[axis])
      copy(source, to: target, axis: axis + 1, offsets: next, size: size)
    }
  }

  private func dense(at memory: UnsafeRawPointer) -> Layout {
    Layout(start: .init(mutating: memory), scalarType: scalarType, shape: shape, strides: Self.denseStrides(shape))
  }

  func read() -> Data {
    var data = Data(count: shape.reduce(scalarType.size, *))
    data.withUnsafeMutableBytes { Self.copy(self, to: dense(at: $0.baseAddress!), size: scalarType.size) }
    return data
  }

  func write(_ data: Data) {
    data.withUnsafeBytes { Self.copy(dense(at: $0.baseAddress!), to: self, size: scalarType.size) }
  }
}

@_addressableForDependencies public struct NDArray: @unchecked Sendable {
  private final class Memory {
    let start: UnsafeMutableRawPointer

    init(count: Int) {
      start = .allocate(byteCount: count, alignment: 16)
      start.initializeMemory(as: UInt8.self, repeating: 0x7b, count: count)  // Nothing promises zeros.
    }
    deinit { start.deallocate() }
  }

  private let memory: Memory
  let layout: Layout

  private init(shape: [Int], scalarType: ScalarType, steps: [Int]) {
    memory = Memory(count: (zip(shape, steps).map(*).max() ?? 1) * scalarType.size)
    layout = Layout(start: memory.start, scalarType: scalarType, shape: shape, strides: steps)
  }

  /// Padded and transposed, as a device may have it.
  init(awkward shape: [Int], scalarType: ScalarType) {
    self.init(
      shape: shape, scalarType: scalarType, steps: Layout.denseStrides(shape.reversed().map { $0 + 1 }).reversed())
  }

  public init(shape: [Int], scalarType: NDArray.ScalarType) {
    self.init(shape: shape, scalarType: scalarType, steps: Layout.denseStrides(shape))
  }

  public init(descriptor: consuming NDArrayDescriptor) {
    self.init(awkward: descriptor.shape, scalarType: descriptor.scalarType)
  }

  public var scalarType: NDArray.ScalarType { layout.scalarType }
  public var shape: [Int] { layout.shape }
  public var strides: [Int] { layout.strides }
  public var interleaveLayout: NDArray.InterleaveLayout? { nil }

  @_lifetime(borrow self)
  @_addressableSelf public func rawView() -> NDArray.RawView { RawView(layout) }

  @_lifetime(&self)
  public mutating func mutableRawView() -> NDArray.MutableRawView { MutableRawView(layout) }

  public struct InterleaveLayout: Sendable, Equatable {}

  public enum ScalarType: Hashable, Sendable, CaseIterable {
    case bool
    case int8
    case int16
    case int32
    case uint8
    case float16
    case float32
    case bfloat16

    var size: Int { [.int32, .float32].contains(self) ? 4 : [.int16, .float16, .bfloat16].contains(self) ? 2 : 1 }

    init(_ name: String) { self = Self.allCases.first { "\($0)" == name }! }
  }

  @_addressableForDependencies public struct RawView: ~Escapable {
    let layout: Layout

    @_lifetime(immortal)
    init(_ layout: Layout) { self.layout = layout }

    @_lifetime(copy bytes)
    public init(
      bytes: RawSpan, byteOffset: Int = 0, scalarType: NDArray.ScalarType, shape: [Int], strides: [Int] = [],
      interleaveLayout: NDArray.InterleaveLayout? = nil
    ) {
      precondition(!strides.isEmpty || byteOffset + shape.reduce(scalarType.size, *) <= bytes.byteCount)
      layout = Layout(
        start: bytes.withUnsafeBytes { .init(mutating: $0.baseAddress! + byteOffset) }, scalarType: scalarType,
        shape: shape, strides: strides.isEmpty ? Layout.denseStrides(shape) : strides)
    }

    public func withUnsafeBytes<R, E>(
      _ body: (UnsafeRawPointer, _ shape: Span<Int>, _ strides: Span<Int>) throws(E) -> R
    ) throws(E) -> R where E: Error {
      let (shape, strides) = (layout.shape, layout.strides)
      return try body(layout.start, shape.span, strides.span)
    }
  }

  public struct MutableRawView: ~Copyable, ~Escapable {
    let layout: Layout

    @_lifetime(immortal)
    init(_ layout: Layout) { self.layout = layout }

    public consuming func withUnsafeMutableBytes<R, E>(
      _ body: (UnsafeMutableRawPointer, _ shape: Span<Int>, _ strides: Span<Int>) throws(E) -> R
    ) throws(E) -> R where E: Error {
      let (shape, strides) = (layout.shape, layout.strides)
      return try body(layout.start, shape.span, strides.span)
    }
  }
}

public struct NDArrayDescriptor: Sendable, Equatable {
  let array: Wire.Array

  public var scalarType: NDArray.ScalarType { .init(array.dtype) }
  public var shape: [Int] { array.shape }
}
