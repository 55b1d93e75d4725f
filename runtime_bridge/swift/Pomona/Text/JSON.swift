// JSON that keeps the order of its keys.

import Foundation
internal import PomonaNative

/// A JSON value, such as a schema, a tool or a template's argument. Write it as a literal, or parse it from a text.
///
/// An object keeps the order of its keys, because a model sees them, and fills in a schema, in that order.
public enum JSON: Sendable, Equatable {
  case null
  case bool(Bool)
  case int(Int)
  case double(Double)
  case string(String)
  case array([JSON])
  case object([Member])

  /// A key of an object, with its value.
  public struct Member: Sendable, Equatable {
    public var key: String
    public var value: JSON

    public init(_ key: String, _ value: JSON) { (self.key, self.value) = (key, value) }
  }

  /// Parses a text that is nested at most 128 levels deep.
  public init(parsing text: String) throws(PomonaError) {
    var builder = Builder()
    let failure = withUnsafeMutablePointer(to: &builder) { builder in
      pomona_parse_json(text, text.utf8.count, builder) {
        $0!.assumingMemoryBound(to: Builder.self).pointee.add($1!.pointee)
      }
    }
    try PomonaError.check(failure)
    self = builder.values[0]
  }

  /// The value of an object's key. Setting a new key appends it, and setting nil removes it.
  public subscript(key: String) -> JSON? {
    get { members.last { $0.key == key }?.value }
    set {
      var members = members
      let place = members.firstIndex { $0.key == key } ?? members.count
      members.removeAll { $0.key == key }
      if let newValue { members.insert(Member(key, newValue), at: place) }
      self = .object(members)
    }
  }

  /// The text, if this is a string.
  public var string: String? { if case .string(let text) = self { text } else { nil } }

  /// Those of an array, and otherwise none.
  public var elements: [JSON] { if case .array(let elements) = self { elements } else { [] } }

  /// Those of an object, and otherwise none.
  public var members: [Member] { if case .object(let members) = self { members } else { [] } }

  /// The value as one of the app's own types.
  public func decode<Value: Decodable>(as type: Value.Type = Value.self) throws -> Value {
    try JSONDecoder().decode(type, from: Data(description.utf8))
  }

  private struct Builder {
    var values: [JSON] = []
    private var keys: [String] = []
    private var starts: [Int] = []  // Where in `values` each open array or object starts.

    mutating func add(_ event: PomonaJsonEvent) {
      switch event.kind {
      case kPomonaJsonBool: values.append(.bool(event.integer != 0))
      case kPomonaJsonInt: values.append(.int(Int(event.integer)))
      case kPomonaJsonDouble: values.append(.double(event.number))
      case kPomonaJsonString: values.append(.string(String(event.text, length: event.length)))
      case kPomonaJsonKey: keys.append(String(event.text, length: event.length))
      case kPomonaJsonStart: starts.append(values.count)
      case kPomonaJsonArrayEnd: values.append(.array(closed()))
      case kPomonaJsonObjectEnd:
        let inside = closed()
        values.append(.object(zip(keys.suffix(inside.count), inside).map(Member.init)))
        keys.removeLast(inside.count)
      default: values.append(.null)
      }
    }

    private mutating func closed() -> [JSON] {
      let start = starts.removeLast()
      defer { values.removeSubrange(start...) }
      return Array(values[start...])
    }
  }
}

extension JSON: CustomStringConvertible {
  /// The JSON text.
  public var description: String { text(Style()) }

  /// The options of Python's `json.dumps`, whose spelling chat templates were written for.
  struct Style {
    var indent: String?
    var separators = (item: ", ", key: ": ")
    var sortsKeys = false
  }

  func text(_ style: Style, depth: Int = 0) -> String {
    func enclosed(_ items: [String], _ open: String, _ close: String) -> String {
      func newline(_ depth: Int) -> String { style.indent.map { "\n" + String(repeating: $0, count: depth) } ?? "" }
      let inside = items.map { newline(depth + 1) + $0 }.joined(separator: style.separators.item)
      return open + inside + (items.isEmpty ? "" : newline(depth)) + close
    }
    switch self {
    case .null: return "null"
    case .bool(let value): return "\(value)"
    case .int(let value): return "\(value)"
    case .double(let value): return "\(value)"
    case .string(let text): return Self.quoted(text)
    case .array(let elements): return enclosed(elements.map { $0.text(style, depth: depth + 1) }, "[", "]")
    case .object(let members):
      let ordered = style.sortsKeys ? members.sorted { $0.key < $1.key } : members
      let items = ordered.map { Self.quoted($0.key) + style.separators.key + $0.value.text(style, depth: depth + 1) }
      return enclosed(items, "{", "}")
    }
  }

  private static func quoted(_ text: String) -> String {
    let encoder = JSONEncoder()
    encoder.outputFormatting = .withoutEscapingSlashes
    return String(decoding: try! encoder.encode(text), as: UTF8.self)  // Every string can be encoded.
  }
}

extension JSON: ExpressibleByBooleanLiteral, ExpressibleByIntegerLiteral, ExpressibleByFloatLiteral,
  ExpressibleByStringInterpolation, ExpressibleByArrayLiteral, ExpressibleByDictionaryLiteral
{
  public init(booleanLiteral value: Bool) { self = .bool(value) }
  public init(integerLiteral value: Int) { self = .int(value) }
  public init(floatLiteral value: Double) { self = .double(value) }
  public init(stringLiteral value: String) { self = .string(value) }
  public init(arrayLiteral elements: JSON...) { self = .array(elements) }
  public init(dictionaryLiteral members: (String, JSON)...) { self = .object(members.map(Member.init)) }
}

extension String {
  /// From UTF-8 that may hold null bytes.
  init(_ text: UnsafePointer<CChar>?, length: Int) {
    self.init(decoding: UnsafeRawBufferPointer(start: text, count: length), as: UTF8.self)
  }
}
