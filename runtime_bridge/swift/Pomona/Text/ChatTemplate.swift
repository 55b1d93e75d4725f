// Renders a chat template with swift-jinja, as transformers does with Jinja.

#if Transformers
  import Foundation
  internal import Jinja

  struct ChatTemplate: Sendable {
    private let template: Template

    init(_ source: String) throws {
      // Jinja reads any line end as a newline, and drops one at the end of the template.
      var source = source.replacing("\r\n", with: "\n")
      if source.hasSuffix("\n") { source.removeLast() }
      template = try Template(Self.renamed(source), with: .init(lstripBlocks: true, trimBlocks: true))
    }

    /// Jinja lets a variable be named `call`, as loops over tool calls do, but swift-jinja reserves that word. And our
    /// filter `string` needs another name, because swift-jinja would also take it for the test in `x is string`.
    private static func renamed(_ source: String) throws -> String {
      let hasCallBlock = source.contains("endcall")
      let string = #"'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*""#
      let tag = try Regex(#"(?s)\{[{%](?:\#(string)|[^'"])*?[%}]\}"#).matchingSemantics(.unicodeScalar)
      let word = try Regex(#"(?s)\#(string)|\|\s*string\b|\.?\w+"#).matchingSemantics(.unicodeScalar)
      return source.replacing(tag) { match in
        let code = String(source[match.range])
        return code.replacing(word) { match -> Substring in
          let found = code[match.range]
          if found.hasPrefix("|") { return "| pomona_string" }
          return found == "call" && !hasCallBlock ? "pomona_call" : found
        }
      }
    }

    func render(_ variables: JSON) throws -> String {
      var context = Dictionary(variables.members.map { ($0.key, Jinja.Value(json: $0.value)) }) { $1 }
      context["tojson"] = .function { arguments, options, _ in .string(try Self.toJSON(arguments, options)) }
      context["raise_exception"] = .function { arguments, _, _ in throw PomonaError("\(arguments.first ?? "")") }
      context["pomona_string"] = .function { given, _, _ in .string(Self.pythonString(given.first ?? .undefined)) }
      return try template.render(context)
    }

    /// Templates write a tool's arguments and results with the filter `string`, so it has to spell them as Python does.
    private static func pythonString(_ value: Jinja.Value, quotes: Bool = false) -> String {
      func list(_ items: [String]) -> String { items.joined(separator: ", ") }
      switch value {
      case .null: return "None"
      case .boolean(let value): return value ? "True" : "False"
      case .array(let elements): return "[\(list(elements.map { pythonString($0, quotes: true) }))]"
      case .object(let members): return "{\(list(members.map { "\($0): \(pythonString($1, quotes: true))" }))}"
      case .string(let text) where quotes:
        let json = JSON.string(text).description
        if text.contains("'"), !text.contains("\"") { return json }
        return "'\(json.dropFirst().dropLast().replacing("\\\"", with: "\"").replacing("'", with: "\\'"))'"
      default: return value.description
      }
    }

    /// transformers' filter. swift-jinja's own sorts the keys, leaves out the spaces and escapes what is not ASCII.
    private static func toJSON(_ arguments: [Jinja.Value], _ named: [String: Jinja.Value]) throws -> String {
      let names = ["value", "ensure_ascii", "indent", "separators", "sort_keys"]
      let options = try named.merging(zip(names, arguments)) { $1 }.mapValues(JSON.init(jinja:))
      var style = JSON.Style(indent: options["indent"]?.string, sortsKeys: options["sort_keys"] == true)
      if case .int(let width) = options["indent"] { style.indent = String(repeating: " ", count: max(width, 0)) }
      if style.indent != nil { style.separators.item = "," }
      if let given = options["separators"]?.elements.compactMap(\.string), given.count == 2 {
        style.separators = (given[0], given[1])
      }
      let text = options["value", default: .null].text(style)
      guard options["ensure_ascii"] == true else { return text }
      return text.utf16.map { $0 < 0x7f ? String(UnicodeScalar(UInt8($0))) : String(format: "\\u%04x", $0) }.joined()
    }
  }

  extension Jinja.Value {
    fileprivate init(json: JSON) {
      switch json {
      case .null: self = .null
      case .bool(let value): self = .boolean(value)
      case .int(let value): self = .int(value)
      case .double(let value): self = .double(value)
      case .string(let text): self = .string(text)
      case .array(let elements): self = .array(elements.map(Self.init(json:)))
      case .object(let members):
        self = .object(OrderedDictionary(members.map { (ObjectKey.string($0.key), Self(json: $0.value)) }) { $1 })
      }
    }
  }

  extension JSON {
    fileprivate init(jinja value: Jinja.Value) throws {
      switch value {
      case .null: self = .null
      case .boolean(let value): self = .bool(value)
      case .int(let value): self = .int(value)
      case .double(let value): self = .double(value)
      case .string(let text): self = .string(text)
      case .array(let elements): self = .array(try elements.map(JSON.init(jinja:)))
      case .object(let members): self = .object(try members.map { Member($0.stringValue, try JSON(jinja: $1)) })
      default: throw PomonaError("tojson was given a value that is undefined or not JSON.")
      }
    }
  }
#endif
