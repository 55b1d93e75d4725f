// A message of a conversation.

/// A message as transformers has it: a role, a content, and any other key that the model's chat template reads.
public struct Message: Sendable, Equatable {
  /// The object that the chat template gets.
  public var json: JSON

  public init(json: JSON) { self.json = json }
  public init(role: String, content: String) { json = ["role": .string(role), "content": .string(content)] }

  public static func system(_ content: String) -> Message { Message(role: "system", content: content) }
  public static func user(_ content: String) -> Message { Message(role: "user", content: content) }
  public static func assistant(_ content: String) -> Message { Message(role: "assistant", content: content) }

  /// "system", "user", "assistant" or "tool".
  public var role: String {
    get { json["role"]?.string ?? "" }
    set { json["role"] = .string(newValue) }
  }

  public var content: String {
    get { json["content"]?.string ?? "" }
    set { json["content"] = .string(newValue) }
  }
}

/// A message is saved as one string of JSON, since an encoder would reorder its keys.
extension Message: Codable {
  public init(from decoder: any Decoder) throws { json = try JSON(parsing: String(from: decoder)) }
  public func encode(to encoder: any Encoder) throws { try json.description.encode(to: encoder) }
}
