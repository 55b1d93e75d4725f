// The functions that a model may call, and its calls.

/// A function that the model may call. The app runs it, and sends its result as a message.
public struct Tool: Sendable, Equatable {
  /// The object that the chat template gets, as in transformers.
  public let json: JSON

  /// `parameters` is the JSON Schema of an object, which holds the arguments.
  public init(name: String, description: String, parameters: JSON = ["type": "object", "properties": [:]]) {
    let function: JSON = ["name": .string(name), "description": .string(description), "parameters": parameters]
    json = ["type": "function", "function": function]
  }

  public init(json: JSON) { self.json = json }
}

/// Whether the model has to call a tool.
public enum ToolChoice: Sendable, Equatable {
  /// The model decides.
  case auto
  /// It has to call one.
  case required
  /// It must not call any. This is Python's "none", a name that Swift would read as nil.
  case never
  /// It has to call the tool of this name.
  case named(String)

  var json: JSON {
    switch self {
    case .auto: "auto"
    case .required: "required"
    case .never: "none"
    case .named(let name): .string(name)
    }
  }
}

/// A call that the model asks for.
public struct ToolCall: Sendable, Equatable {
  public let id: String
  public let name: String
  /// An object that satisfies the tool's `parameters`. `arguments.decode(as:)` gives one of the app's own types.
  public let arguments: JSON

  init(json: JSON) {
    (id, name, arguments) = (json["id"]?.string ?? "", json["name"]?.string ?? "", json["arguments"] ?? [:])
  }
}
