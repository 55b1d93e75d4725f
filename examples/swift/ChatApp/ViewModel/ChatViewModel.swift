// The state of the chat app. It imports no SwiftUI, so its tests also run on Linux.

import Foundation
import Observation
import Pomona

@MainActor @Observable
public final class ChatViewModel {
  /// What the user is typing.
  public var input = ""
  public private(set) var messages: [Message] = []
  public private(set) var error: String?
  public private(set) var isLoading = false

  private var chat: Chat?
  private var turn: Task<Void, Never>?
  private let options: GenerationOptions

  public init(options: GenerationOptions = .init()) { self.options = options }

  public var isAnswering: Bool { turn != nil }
  public var canSend: Bool { chat != nil && !isLoading && !isAnswering && !input.allSatisfy(\.isWhitespace) }

  /// Starts a new conversation with the model at `url`.
  public func load(_ url: URL, tokenizer: TokenizerLoader? = defaultTokenizerLoader) async {
    await stop()
    (isLoading, error) = (true, nil)
    defer { isLoading = false }
    do {
      chat = Chat(try await Model.load(url, tokenizer: tokenizer))
      messages = []
    } catch {
      self.error = error.localizedDescription
    }
  }

  /// Sends the input, and returns once the answer has ended or been stopped.
  public func send() async {
    guard canSend, let chat else { return }
    let text = input
    (input, error) = ("", nil)
    messages += [.user(text), .assistant("")]
    turn = Task {
      let before = chat.messages
      do {
        for try await piece in chat.stream(text, options: options) { messages[messages.count - 1].content += piece }
      } catch {
        if !(error is CancellationError) { self.error = error.localizedDescription }
      }
      if chat.messages == before, input.isEmpty { input = text }  // The turn left no trace, so offer the text again.
      (messages, turn) = (chat.messages, nil)
    }
    await turn?.value
  }

  /// Stops the answer, and keeps what has come so far.
  public func stop() async {
    turn?.cancel()
    await turn?.value
  }
}
