// A grammar library for tests, which forwards to grammar_server.py.

import Foundation
import PomonaNative
import PythonProcess

private struct Request: Encodable {
  let verb: String
  var handle: Int?
  var text: String?
  var number: Int?
  var ids: [Int32]?
}

private let server = PythonProcess(script: "grammar_server.py")

private func call<Reply: Decodable>(_ request: Request, buffers: [Data] = [], then use: (Reply) -> Void)
  -> UnsafeMutablePointer<CChar>?
{
  do {
    use(try server.call(request, buffers: buffers).0)
    return nil
  } catch {
    return strdup("\(error)")
  }
}

/// With the trait `StructuredOutput` on this does nothing, and the same tests run on the package XGrammar.
func provideGrammarLibrary() {
  #if !StructuredOutput
    var library = PomonaGrammarLibrary()
    library.make_compiler = { tokens, lengths, count, stops, stopCount, _, made in
      let request = Request(verb: "make_compiler", ids: Array(UnsafeBufferPointer(start: stops, count: stopCount)))
      let vocabulary = (0..<count).map { Data(bytes: tokens![$0]!, count: lengths![$0]) }
      return call(request, buffers: vocabulary) { (handle: Int) in made!.pointee = .init(bitPattern: handle) }
    }
    library.make_matcher = { compiler, ebnf, made in
      let request = Request(verb: "make_matcher", handle: Int(bitPattern: compiler), text: String(cString: ebnf!))
      return call(request) { (handle: Int) in made!.pointee = .init(bitPattern: handle) }
    }
    library.fill_mask = { matcher, mask, words in
      let request = Request(verb: "fill_mask", handle: Int(bitPattern: matcher), number: words)
      return call(request) { (found: [Int32]) in mask!.update(from: found, count: words) }
    }
    library.accept = { matcher, token, isAccepted in
      call(Request(verb: "accept", handle: Int(bitPattern: matcher), number: Int(token))) { isAccepted!.pointee = $0 }
    }
    library.forced_text = { matcher, bytes, length in
      call(Request(verb: "forced_text", handle: Int(bitPattern: matcher))) { (found: [UInt8]) in
        bytes!.pointee = memcpy(malloc(found.count + 1), found, found.count).assumingMemoryBound(to: CChar.self)
        length!.pointee = found.count
      }
    }
    (library.free_matcher, library.free_compiler) = ({ _ in }, { _ in })
    pomona_set_grammar_library(&library)
  #endif
}
