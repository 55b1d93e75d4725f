// Core AI's arrays as the engine's, and the state that stays in one between calls.

#if canImport(CoreAI)
  import CoreAI
  import PomonaNative

  struct Refusal: Error, CustomStringConvertible {
    let description: String

    init(_ description: String) { self.description = description }
  }

  @available(macOS 27, iOS 27, *)
  extension NDArray.ScalarType {
    private static let known: [(name: String, type: Self, size: Int)] = [
      ("float32", .float32, 4), ("float16", .float16, 2), ("int32", .int32, 4), ("bool", .bool, 1),
      ("bfloat16", .bfloat16, 2), ("int16", .int16, 2), ("int8", .int8, 1), ("uint8", .uint8, 1),
    ]

    static func of(_ array: PomonaArray) throws -> (type: Self, size: Int) {
      let name = String(cString: array.dtype)
      guard let found = known.first(where: { $0.name == name }) else { throw Refusal("Core AI has no \(name)") }
      return (found.type, found.size)
    }

    var dtype: String { Self.known.first { $0.type == self }?.name ?? "\(self)" }
  }

  extension PomonaArray {
    var sizes: [Int] { (0..<rank).map { Int(shape[$0]) } }

    /// With no strides, it is dense.
    static func lend<Result>(
      _ data: UnsafeRawPointer?, dtype: String, shape: [Int], strides: [Int] = [], to body: (PomonaArray) -> Result
    ) -> Result {
      dtype.withCString { dtype in
        (shape + strides).map(Int64.init).withUnsafeBufferPointer { numbers in
          let steps = strides.isEmpty ? nil : numbers.baseAddress! + shape.count
          return body(
            PomonaArray(
              dtype: dtype, rank: shape.count, shape: numbers.baseAddress, strides: steps, data: .init(mutating: data)))
        }
      }
    }

    func give(as name: String, isState: Bool = false, to reply: Reply) {
      name.withCString { name in
        var argument = PomonaArgument(name: name, array: self, held: nil, is_state: isState)
        reply.pointee.give(reply, &argument)
      }
    }
  }

  @available(macOS 27, iOS 27, *)
  extension NDArray {
    /// Only a tensor that was converted with an interleaved layout has one, and pomona asks for none.
    private func requirePlainLayout() throws {
      if interleaveLayout != nil { throw Refusal("an array is interleaved") }
    }

    /// It may be padded or transposed, so the engine goes by its strides.
    func lend<Result>(to body: (PomonaArray) -> Result) throws -> Result {
      try requirePlainLayout()
      let (dtype, shape, strides) = (scalarType.dtype, shape, strides)
      return rawView().withUnsafeBytes { data, _, _ in
        PomonaArray.lend(data, dtype: dtype, shape: shape, strides: strides, to: body)
      }
    }

    func give(as name: String, to reply: Reply) throws { try lend { $0.give(as: name, to: reply) } }

    mutating func fill(from source: PomonaArray) throws {
      try requirePlainLayout()
      let (dtype, shape, strides) = (scalarType.dtype, shape, strides)
      let fits = mutableRawView().withUnsafeMutableBytes { data, _, _ in
        PomonaArray.lend(data, dtype: dtype, shape: shape, strides: strides) { pomona_copy([source], [$0]) }
      }
      if !fits { throw Refusal("a state has another type than its first value") }
    }
  }

  /// A buffer, in memory that Core AI chose. Calls update it in place.
  @available(macOS 27, iOS 27, *)
  final class State {
    let array = UnsafeMutablePointer<NDArray>.allocate(capacity: 1)  // A view may point into the struct itself.
    private let descriptor: Box<NDArrayDescriptor?>

    init(_ values: PomonaArray, descriptor: NDArrayDescriptor?) throws {
      self.descriptor = Box(descriptor)
      let type = try? NDArray.ScalarType.of(values).type  // Without one, `fill` refuses.
      array.initialize(
        to: descriptor.map { NDArray(descriptor: $0) } ?? NDArray(shape: values.sizes, scalarType: type ?? .uint8))
      try array.pointee.fill(from: values)
    }

    deinit { array.deinitialize(count: 1).deallocate() }

    func copy() throws -> State {
      try array.pointee.lend { values in Result { try State(values, descriptor: descriptor.value) } }.get()
    }
  }
#endif
