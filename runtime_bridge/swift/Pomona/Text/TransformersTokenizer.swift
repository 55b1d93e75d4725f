// The default tokenizer: swift-transformers, set up to give the ids and the text of Python's `tokenizers`.

#if Transformers
  import Foundation
  internal import Hub
  internal import Tokenizers

  /// A tokenizer or a template that the libraries cannot read is an error only when it is used.
  struct TransformersTokenizer: Tokenizer {
    private let vocabulary: Result<Vocabulary, any Error>
    private let template: Result<ChatTemplate, any Error>

    init(_ stored: StoredTokenizer) {
      vocabulary = Result { try Vocabulary(JSON(parsing: stored.definition)) }
      template = Result { try ChatTemplate(stored.chatTemplate ?? "") }
    }

    func encode(_ text: String, addSpecialTokens: Bool) throws -> [Int] {
      try vocabulary.get().encode(text, addSpecialTokens: addSpecialTokens)
    }

    func decode(_ tokens: [Int]) throws -> String { try vocabulary.get().decode(tokens) }

    func renderChatTemplate(variables: JSON) throws -> String { try template.get().render(variables) }
  }

  private struct Vocabulary: Sendable {
    /// swift-transformers chooses the algorithm by the name of a class in transformers.
    private static let classes = ["BPE": "GPT2Tokenizer", "WordPiece": "BertTokenizer", "Unigram": "T5Tokenizer"]

    /// The steps that swift-transformers has, and the key of a sequence of them. Any other would end the process.
    private static let stages = [
      (
        "normalizer", "normalizers",
        "Prepend Replace Lowercase NFD NFC NFKD NFKC BertNormalizer Precompiled StripAccents Strip"
      ),
      (
        "pre_tokenizer", "pretokenizers",
        "ByteLevel Punctuation Digits Split Whitespace WhitespaceSplit Metaspace BertPreTokenizer"
      ),
      ("post_processor", "processors", "TemplateProcessing ByteLevel RobertaProcessing BertProcessing"),
      ("decoder", "decoders", "WordPiece ByteLevel Replace ByteFallback Fuse Strip Metaspace"),
    ]

    /// A token of our own, which no text encodes to. swift-transformers ends the process on a byte that a BPE
    /// vocabulary lacks, unless there is an unknown token, and it drops byte tokens at the end of a text.
    private static let placeholder = (text: "<pomona-placeholder>", id: -1)

    /// Its WordPiece compares tokens as Swift's strings, to which "e" and a combining accent equal "é". So the text and
    /// the vocabulary both get a combining grapheme joiner before each such accent, which keeps the two apart.
    private static let accent = #"[\u0300-\u036F\u3099\u309A]"#
    private static let joiner = "\u{34F}"

    private let tokenizer: any Tokenizers.Tokenizer
    private let separatesAccents: Bool
    private let decodesBytes: Bool

    init(_ original: JSON) throws {
      var definition = original
      let model = original["model"] ?? .null
      let algorithm = model["type"]?.string ?? ""
      guard let name = Self.classes[algorithm] else { throw Self.unsupported("model", algorithm) }
      for (stage, key, known) in Self.stages {
        for type in Self.steps(original[stage], key).map({ $0["type"]?.string ?? "" }) {
          guard known.split(separator: " ").contains(type[...]) else { throw Self.unsupported(stage, type) }
        }
      }
      var normalizers = Self.steps(original["normalizer"], "normalizers").flatMap(Self.corrected)
      separatesAccents = algorithm == "WordPiece"
      if separatesAccents {
        normalizers.append(Self.replace(.string(Self.accent), with: "\(Self.joiner)$0"))
        let vocabulary = (model["vocab"]?.members ?? []).map { JSON.Member(Self.separated($0.key), $0.value) }
        definition["model"]?["vocab"] = .object(vocabulary)
      }
      definition["normalizer"] = ["type": "Sequence", "normalizers": .array(normalizers)]
      let processors = Self.steps(original["post_processor"], "processors").map(Self.asTemplate)
      definition["post_processor"] = ["type": "Sequence", "processors": .array(processors)]
      // Lowercasing and spaces around Chinese characters are the normalizer's job, and cleaning up is the engine's.
      var settings: JSON = [
        "tokenizer_class": .string(name), "do_lower_case": false, "handle_chinese_chars": false,
        "clean_up_tokenization_spaces": false, "fuse_unk": .bool(algorithm == "Unigram" || model["fuse_unk"] == true),
      ]
      if algorithm == "BPE" {
        let entry = JSON.Member(Self.placeholder.text, .int(Self.placeholder.id))
        definition["model"]?["vocab"] = .object((model["vocab"]?.members ?? []) + [entry])
        settings["unk_token"] = .string(model["unk_token"]?.string ?? Self.placeholder.text)
      }
      tokenizer = try AutoTokenizer.from(
        tokenizerConfig: Config(json: settings), tokenizerData: Config(json: definition))
      let decoders = Self.steps(original["decoder"], "decoders")
      decodesBytes = algorithm == "BPE" && decoders.contains { $0["type"] == "ByteFallback" }
    }

    func encode(_ text: String, addSpecialTokens: Bool) -> [Int] {
      // Its Metaspace makes a space of an empty text.
      let spurious = [Self.placeholder.id] + (text.isEmpty ? tokenizer.encode(text: "", addSpecialTokens: false) : [])
      return tokenizer.encode(text: text, addSpecialTokens: addSpecialTokens).filter { !spurious.contains($0) }
    }

    func decode(_ tokens: [Int]) -> String {
      let known = tokens.filter { tokenizer.convertIdToToken($0) != nil }
      if known.isEmpty { return "" }  // The WordPiece decoder needs a token.
      if separatesAccents {
        return tokenizer.decode(tokens: known).replacingOccurrences(
          of: " ##(?=\\p{M})|\(Self.joiner)", with: "", options: .regularExpression)
      }
      guard decodesBytes else { return tokenizer.decode(tokens: known) }
      let text = tokenizer.decode(tokens: known + [Self.placeholder.id])
      return String(decoding: text.utf8.dropLast(Self.placeholder.text.utf8.count), as: UTF8.self)
    }

    private static func steps(_ step: JSON?, _ key: String) -> [JSON] {
      guard let step, step != .null else { return [] }
      return step["type"] == "Sequence" ? (step[key]?.elements ?? []).flatMap { steps($0, key) } : [step]
    }

    private static func replace(_ pattern: JSON, with text: JSON) -> JSON {
      ["type": "Replace", "pattern": ["Regex": pattern], "content": text]
    }

    private static func separated(_ token: String) -> String {
      if token.utf8.allSatisfy({ $0 < 0x80 }) { return token }
      return token.replacingOccurrences(of: accent, with: "\(joiner)$0", options: .regularExpression)
    }

    /// swift-transformers' BertNormalizer keeps control characters, and its StripAccents keeps accents.
    private static func corrected(_ normalizer: JSON) -> [JSON] {
      if normalizer["type"] == "StripAccents" { return [replace(#"\p{M}"#, with: "")] }
      guard normalizer["type"] == "BertNormalizer", normalizer["clean_text"] == true else { return [normalizer] }
      return [replace(#"(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\uFFFD]"#, with: ""), replace(#"\s"#, with: " "), normalizer]
    }

    /// swift-transformers' RobertaProcessing adds its tokens even when it is asked not to.
    private static func asTemplate(_ processor: JSON) -> JSON {
      guard let start = processor["cls"]?.elements.first, let end = processor["sep"]?.elements.first else {
        return processor
      }
      let parts: JSON = [["SpecialToken": ["id": start]], ["Sequence": ["id": "A"]], ["SpecialToken": ["id": end]]]
      return ["type": "TemplateProcessing", "single": parts, "pair": []]
    }

    private static func unsupported(_ stage: String, _ type: String) -> PomonaError {
      PomonaError("swift-transformers has no \(stage) '\(type)'. Pass a tokenizer of your own to Model.load, or nil.")
    }
  }

  extension Config {
    /// Its keys compare by bytes. As strings, tokens that differ only in their Unicode normal form would be one.
    fileprivate init(json: JSON) {
      switch json {
      case .null: self = Config([BinaryDistinctString: Config]())["absent"]  // It has no public initializer for null.
      case .bool(let value): self.init(value)
      case .int(let value): self.init(value)
      case .double(let value): self.init(Float(value))
      case .string(let text): self.init(text)
      case .array(let elements): self.init(elements.map(Config.init(json:)))
      case .object(let members):
        self.init(Dictionary(members.map { (BinaryDistinctString($0.key), Config(json: $0.value)) }) { $1 })
      }
    }
  }
#endif
