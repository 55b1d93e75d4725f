// What the engine needs from a tokenizer, and how it calls one.

import Foundation
internal import PomonaNative

/// Converts between text and token ids, and renders the chat template. Several threads may call it at once.
///
/// By default `Model.load` builds one with swift-transformers. To use another library, conform to this and pass a
/// `TokenizerLoader`.
public protocol Tokenizer: Sendable {
  /// With no truncation or padding. `addSpecialTokens` adds those that start and end a text, such as `[CLS]`.
  func encode(_ text: String, addSpecialTokens: Bool) throws -> [Int]

  /// Keeps special tokens, leaves spaces as they are, and writes U+FFFD for bytes that are not a whole character.
  func decode(_ tokens: [Int]) throws -> String

  /// `variables` is an object with all that the template gets: `messages`, `tools`, `bos_token` and so on.
  func renderChatTemplate(variables: JSON) throws -> String
}

/// The tokenizer that a .pte holds.
public struct StoredTokenizer: Sendable {
  /// The text of its tokenizer.json.
  public let definition: String

  /// Its Jinja source, if the model has one.
  public let chatTemplate: String?
}

/// Builds a `Tokenizer` from the one that a .pte holds.
public typealias TokenizerLoader = @Sendable (StoredTokenizer) throws -> any Tokenizer

/// swift-transformers if the package's trait `Transformers` is on, and otherwise none.
public var defaultTokenizerLoader: TokenizerLoader? {
  #if Transformers
    { TransformersTokenizer($0) }
  #else
    nil
  #endif
}

extension StoredTokenizer {
  init?(of model: NativeModel) throws {
    guard let text = try takeText({ pomona_stored_tokenizer(model.pointer, $0) }) else { return nil }
    let stored = try JSON(parsing: text)
    guard let definition = stored["definition"]?.string else { return nil }
    self.init(definition: definition, chatTemplate: stored["chat_template"]?.string)
  }
}

extension PomonaTokenizer {
  private final class Context {
    let tokenizer: any Tokenizer

    init(_ tokenizer: any Tokenizer) { self.tokenizer = tokenizer }

    /// Returns what `work` throws as a message.
    static func call(_ context: UnsafeMutableRawPointer?, _ work: (any Tokenizer) throws -> Void)
      -> UnsafeMutablePointer<CChar>?
    {
      do {
        try work(Unmanaged<Context>.fromOpaque(context!).takeUnretainedValue().tokenizer)
        return nil
      } catch {
        return strdup((error as? any LocalizedError)?.errorDescription ?? "\(error)")
      }
    }
  }

  /// It keeps `tokenizer` until the engine releases it.
  init(_ tokenizer: any Tokenizer) {
    self.init()
    context = Unmanaged.passRetained(Context(tokenizer)).toOpaque()
    encode = { context, text, length, addSpecialTokens, ids, count in
      Context.call(context) {
        give(
          try $0.encode(String(text, length: length), addSpecialTokens: addSpecialTokens).map(Int64.init), ids, count)
      }
    }
    decode = { context, ids, count, text, length in
      Context.call(context) {
        give(try $0.decode(UnsafeBufferPointer(start: ids, count: count).map(Int.init)), text, length)
      }
    }
    render = { context, variables, text, length in
      Context.call(context) {
        give(try $0.renderChatTemplate(variables: JSON(parsing: String(cString: variables!))), text, length)
      }
    }
    release = { Unmanaged<Context>.fromOpaque($0!).release() }
  }
}

private typealias Out<Element> = UnsafeMutablePointer<UnsafeMutablePointer<Element>?>?

/// Copies `elements` into memory that the engine frees.
private func give<Element: BitwiseCopyable>(
  _ elements: [Element], _ out: Out<Element>, _ count: UnsafeMutablePointer<Int>?
) {
  let memory = calloc(elements.count + 1, MemoryLayout<Element>.stride)!
  out!.pointee = memory.initializeMemory(as: Element.self, from: elements, count: elements.count)
  count!.pointee = elements.count
}

private func give(_ text: String, _ out: Out<CChar>, _ length: UnsafeMutablePointer<Int>?) {
  give(text.utf8.map { CChar(truncatingIfNeeded: $0) }, out, length)
}
