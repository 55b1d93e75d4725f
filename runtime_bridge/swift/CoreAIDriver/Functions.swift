// Loads a Core AI model, and runs its functions.

#if canImport(CoreAI)
  import CoreAI
  import Foundation
  import PomonaNative

  @available(macOS 27, iOS 27, *)
  final class LoadedModel {
    let model: Box<AIModel>
    let waiter = Waiter()
    let callLock = NSLock()  // Calls on one model that overlap are reported to give wrong outputs.

    init(_ asset: PomonaAsset, reply: Reply) throws {
      let url = URL(fileURLWithPath: String(cString: asset.path), isDirectory: true)
      let compute = String(cString: asset.compute)
      var options: SpecializationOptions =
        switch compute {
        case "cpu": .cpuOnly
        case "gpu": .init(preferredComputeUnitKind: .gpu)
        case "neural-engine": .init(preferredComputeUnitKind: .neuralEngine)
        default: .default
        }
      // A bundle may load only with the default options, unchanged.
      if compute != "default" { options.expectFrequentReshapes = asset.expects_reshapes }
      // What a bookmark names has to outlive its source. If the system purges it, the engine extracts that again.
      let policy: AIModelCache.Policy = asset.wants_bookmark ? .init(purgeConditions: .storagePressure) : .default
      model = Box(
        try waiter.wait { try await AIModel.specialize(contentsOf: url, options: options, cachePolicy: policy) })
      guard asset.wants_bookmark else { return }
      model.value.bookmarkData.withUnsafeBytes { bytes in
        PomonaArray.lend(bytes.baseAddress, dtype: "uint8", shape: [bytes.count]) { $0.give(as: "bookmark", to: reply) }
      }
    }

    init(bookmark: Data) throws {
      guard let found = try AIModel(resolvingBookmark: bookmark) else { throw Refusal("the bookmark is stale") }
      model = Box(found)
    }
  }

  /// The lifetime checker cannot follow views that are gathered in a loop. The engine keeps each state until the call
  /// returns, and no two arguments share one.
  @available(macOS 27, iOS 27, *)
  extension NDArray {
    @_unsafeNonescapableResult
    @_lifetime(immortal)
    fileprivate static func reading(_ array: inout NDArray) -> RawView { array.rawView() }

    @_unsafeNonescapableResult
    @_lifetime(immortal)
    fileprivate static func writing(_ array: inout NDArray) -> MutableRawView { array.mutableRawView() }

    @_unsafeNonescapableResult
    @_lifetime(immortal)
    fileprivate static func borrowing(_ array: PomonaArray) throws -> RawView {
      let (type, size) = try ScalarType.of(array)
      let memory = UnsafeRawBufferPointer(start: array.data, count: array.sizes.reduce(size, *))
      return RawView(bytes: memory.bytes, scalarType: type, shape: array.sizes)
    }
  }

  @available(macOS 27, iOS 27, *)
  final class Function {
    private let owner: LoadedModel
    private let function: Box<InferenceFunction>
    private var parameters: [String: NDArrayDescriptor] = [:]

    init(_ name: String, of owner: LoadedModel, reply: Reply) throws {
      guard let function = try owner.model.value.loadFunction(named: name) else { throw Refusal("there is none") }
      self.owner = owner
      self.function = Box(function)
      let found = function.descriptor
      let inputs = found.inputNames.map { ($0, found.inputDescriptor(of: $0), false) }
      let states = found.stateNames.map { ($0, found.stateDescriptor(of: $0), true) }
      for (name, descriptor, isState) in inputs + states {
        guard case .ndArray(let array)? = descriptor else { throw Refusal("its argument \(name) is no array") }
        parameters[name] = array
        PomonaArray.lend(nil, dtype: array.scalarType.dtype, shape: array.shape) {
          $0.give(as: name, isState: isState, to: reply)
        }
      }
    }

    func makeState(_ initial: PomonaArgument) throws -> State {
      try State(initial.array, descriptor: parameters[String(cString: initial.name)])
    }

    func run(_ arguments: UnsafeBufferPointer<PomonaArgument>, reply: Reply) throws {
      try owner.callLock.withLock { try owner.waiter.wait { try await self.call(arguments, reply: reply) } }
    }

    private func call(_ arguments: UnsafeBufferPointer<PomonaArgument>, reply: Reply) async throws {
      var inputs = InferenceFunction.Inputs()
      var states = InferenceFunction.MutableViews()
      for argument in arguments {
        let name = String(cString: argument.name)
        if argument.held == nil {
          inputs.insert(try NDArray.borrowing(argument.array), for: name)
        } else if argument.is_state {
          states.insert(NDArray.writing(&object(argument.held, as: State.self).array.pointee), for: name)
        } else {
          inputs.insert(NDArray.reading(&object(argument.held, as: State.self).array.pointee), for: name)
        }
      }
      var outputs = try await function.value.run(inputs: inputs, states: states)
      for name in function.value.descriptor.outputNames {
        guard let value = outputs.remove(name) else { throw Refusal("its output \(name) is missing") }
        guard let array = value.ndArray else { throw Refusal("its output \(name) is no array") }
        try array.give(as: name, to: reply)
      }
    }
  }
#endif
