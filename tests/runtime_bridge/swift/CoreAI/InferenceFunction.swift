// The functions of the test-only module CoreAI.

import Foundation
internal import PythonProcess

public struct InferenceValue: ~Copyable {
  let array: NDArray

  public var ndArray: NDArray? {
    consuming get { array }
  }

  public enum Descriptor: Sendable {
    case ndArray(NDArrayDescriptor)
  }
}

public struct InferenceFunctionDescriptor: Sendable {
  let found: Wire.Reply

  public var inputNames: [String] { found.inputs!.map(\.name) }
  public var stateNames: [String] { found.states!.map(\.name) }
  public var outputNames: [String] { found.outputs!.map(\.name) }

  public func inputDescriptor(of inputName: String) -> InferenceValue.Descriptor? {
    found.inputs!.first { $0.name == inputName }.map { .ndArray(.init(array: $0)) }
  }

  public func stateDescriptor(of stateName: String) -> InferenceValue.Descriptor? {
    found.states!.first { $0.name == stateName }.map { .ndArray(.init(array: $0)) }
  }
}

public struct InferenceFunction: Sendable {
  public let descriptor: InferenceFunctionDescriptor
  let model: AIModel.Remote
  let name: String

  public struct Inputs: ~Escapable {
    var layouts: [String: Layout] = [:]

    @_lifetime(immortal)
    public init() {}

    @_lifetime(self: copy rawView)
    public mutating func insert(_ rawView: consuming NDArray.RawView, for inputName: String) {
      layouts[inputName] = rawView.layout
    }
  }

  public struct MutableViews: ~Copyable, ~Escapable {
    var layouts: [String: Layout] = [:]

    @_lifetime(immortal)
    public init() {}

    @_lifetime(self: copy mutableRawView)
    public mutating func insert(_ mutableRawView: consuming NDArray.MutableRawView, for name: String) {
      layouts[name] = mutableRawView.layout
    }
  }

  public struct Outputs: ~Copyable {
    var arrays: [String: NDArray] = [:]

    public mutating func remove(_ outputName: String) -> InferenceValue? {
      guard let array = arrays.removeValue(forKey: outputName) else { return nil }
      return InferenceValue(array: array)
    }
  }

  public func run(
    inputs: borrowing InferenceFunction.Inputs, states: consuming InferenceFunction.MutableViews = MutableViews(),
    outputViews: consuming InferenceFunction.MutableViews = MutableViews()
  ) async throws -> InferenceFunction.Outputs {
    guard model.calls.add(1, ordering: .sequentiallyConsistent).newValue == 1 else {
      throw PythonProcess.Failure("Two calls on one model overlap.")
    }
    defer { model.calls.subtract(1, ordering: .sequentiallyConsistent) }
    await Task.yield()
    let (given, held) = (Array(inputs.layouts), Array(states.layouts))
    let request = Wire.Request(
      verb: "run", model: model.path, function: name, inputs: given.map(Wire.Array.init),
      states: held.map(Wire.Array.init))
    let (reply, buffers): (Wire.Reply, [Data]) = try Wire.server.call(
      request, buffers: (given + held).map { $0.value.read() })
    for (state, data) in zip(reply.states!, buffers) { states.layouts[state.name]!.write(data) }
    var outputs = Outputs()
    for (output, data) in zip(reply.outputs!, buffers[held.count...]) {
      let array = NDArray(awkward: output.shape, scalarType: .init(output.dtype))
      array.layout.write(data)
      outputs.arrays[output.name] = array
    }
    return outputs
  }
}
