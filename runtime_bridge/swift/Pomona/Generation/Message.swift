// A message of a conversation.

/// A message as transformers has it: a role, a content, and any other key that the model's chat template reads.
public struct Message: Sendable, Equatable {
  /// The object that the chat template gets.
  public var json: JSON

  /// One for each part `["type": "image"]` of the content, in order.
  public var images: [ImageInput]

  public init(json: JSON, images: [ImageInput] = []) { (self.json, self.images) = (json, images) }

  /// The images come before the text.
  public init(role: String, content: String, images: [ImageInput] = []) {
    self.init(json: ["role": .string(role)], images: images)
    self.content = content
  }

  public static func system(_ content: String) -> Message { Message(role: "system", content: content) }
  public static func user(_ content: String, images: [ImageInput] = []) -> Message {
    Message(role: "user", content: content, images: images)
  }
  public static func assistant(_ content: String) -> Message { Message(role: "assistant", content: content) }

  /// What a tool has returned. Results answer the last message's calls in order.
  public static func tool(_ content: String) -> Message { Message(role: "tool", content: content) }

  /// "system", "user", "assistant" or "tool".
  public var role: String {
    get { json["role"]?.string ?? "" }
    set { json["role"] = .string(newValue) }
  }

  /// The text. Setting it keeps the images, and puts them first.
  public var content: String {
    get { json["content"]?.string ?? (json["content"]?.elements ?? []).compactMap { $0["text"]?.string }.joined() }
    set {
      let parts: [JSON] = images.map { _ in ["type": "image"] } + [["type": "text", "text": .string(newValue)]]
      json["content"] = images.isEmpty ? .string(newValue) : .array(parts)
    }
  }
}

/// Its JSON is saved as one string, since an encoder would reorder the keys.
extension Message: Codable {
  private enum CodingKeys: CodingKey { case json, images }

  public init(from decoder: any Decoder) throws {
    let fields = try decoder.container(keyedBy: CodingKeys.self)
    json = try JSON(parsing: fields.decode(String.self, forKey: .json))
    images = try fields.decode([ImageInput].self, forKey: .images)
  }

  public func encode(to encoder: any Encoder) throws {
    var fields = encoder.container(keyedBy: CodingKeys.self)
    try fields.encode(json.description, forKey: .json)
    try fields.encode(images, forKey: .images)
  }
}
