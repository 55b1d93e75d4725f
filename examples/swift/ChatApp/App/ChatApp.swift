// A chat app for macOS and iOS. On a Mac: swift run -c release ChatApp

import ChatViewModel
import Pomona
import SwiftUI
import UniformTypeIdentifiers

@main
struct ChatApp: App {
  var body: some Scene {
    WindowGroup { ChatView() }
  }
}

struct ChatView: View {
  @State private var chat = ChatViewModel()
  @State private var isChoosingModel = false

  var body: some View {
    VStack {
      ScrollView {
        LazyVStack(spacing: 8) {
          ForEach(Array(chat.messages.enumerated()), id: \.offset) { _, message in Bubble(message: message) }
        }
      }
      .defaultScrollAnchor(.bottom)
      if chat.isLoading { ProgressView("Loading the model") }
      if let error = chat.error { Text(error).foregroundStyle(.red) }
      HStack {
        Button("Open Model") { isChoosingModel = true }.disabled(chat.isLoading)
        TextField("Message", text: $chat.input).onSubmit { Task { await chat.send() } }
        if chat.isAnswering {
          Button("Stop") { Task { await chat.stop() } }
        } else {
          Button("Send") { Task { await chat.send() } }.disabled(!chat.canSend)
        }
      }
    }
    .padding()
    .fileImporter(isPresented: $isChoosingModel, allowedContentTypes: [.data]) { choice in
      guard case .success(let url) = choice else { return }
      _ = url.startAccessingSecurityScopedResource()  // The model reads its file for as long as it lives.
      Task { await chat.load(url) }
    }
  }
}

struct Bubble: View {
  let message: Message

  var body: some View {
    let isUser = message.role == "user"
    Text(message.content)
      .textSelection(.enabled)
      .padding(10)
      .background(isUser ? Color.blue.opacity(0.2) : Color.gray.opacity(0.2), in: .rect(cornerRadius: 12))
      .frame(maxWidth: .infinity, alignment: isUser ? .trailing : .leading)
  }
}
