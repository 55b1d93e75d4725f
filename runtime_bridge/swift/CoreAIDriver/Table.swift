// Fills the engine's table of C functions with Apple's framework.

import Foundation
import PomonaNative

#if canImport(CoreAI)
  import CoreAI
#endif

/// Null where there is no Core AI: before OS 27, and in the simulator.
@_cdecl("pomona_swift_driver")
public func coreAIDriver() -> UnsafePointer<PomonaDriver>? {
  #if canImport(CoreAI)
    if #available(macOS 27, iOS 27, *) { return Table.shared }
  #endif
  return nil
}

#if canImport(CoreAI)
  typealias Reply = UnsafeMutablePointer<PomonaReply>

  /// Runs `work`, and hands what it throws to the engine.
  private func answer<Result>(_ reply: Reply?, _ work: (Reply) throws -> Result) -> Result? {
    let reply = reply!
    do {
      return try work(reply)
    } catch {
      reply.pointee.decline(reply, String(describing: error))
      return nil
    }
  }

  private func handle(_ object: AnyObject) -> UnsafeMutableRawPointer { Unmanaged.passRetained(object).toOpaque() }

  func object<Object: AnyObject>(_ handle: UnsafeMutableRawPointer?, as: Object.Type) -> Object {
    Unmanaged<Object>.fromOpaque(handle!).takeUnretainedValue()
  }

  @available(macOS 27, iOS 27, *)
  private enum Table {
    #if os(iOS)
      static let platform = "iOS"
    #else
      static let platform = "macOS"
    #endif

    nonisolated(unsafe) static let device = PomonaDevice(
      platform: strdup(platform), architecture: strdup(AIModel.deviceArchitectureName),
      program: strdup(Bundle.main.bundleIdentifier ?? ProcessInfo.processInfo.processName), is_system: true)

    nonisolated(unsafe) static let shared: UnsafePointer<PomonaDriver> = {
      let table = UnsafeMutablePointer<PomonaDriver>.allocate(capacity: 1)
      table.initialize(to: PomonaDriver())
      table.pointee.device = { found, _ in found!.pointee = Table.device }
      table.pointee.load = { asset, reply in
        answer(reply) { handle(try LoadedModel(asset!.pointee, reply: $0)) }
      }
      table.pointee.resume = { bookmark, size, reply in
        answer(reply) { _ in handle(try LoadedModel(bookmark: Data(bytes: bookmark!, count: size))) }
      }
      table.pointee.forget = { bookmark, size, reply in
        _ = answer(reply) { _ in try AIModelCache.deleteEntry(referencedBy: Data(bytes: bookmark!, count: size)) }
      }
      table.pointee.load_function = { model, name, reply in
        answer(reply) {
          handle(try Function(String(cString: name!), of: object(model, as: LoadedModel.self), reply: $0))
        }
      }
      table.pointee.run = { function, arguments, count, reply in
        _ = answer(reply) {
          try object(function, as: Function.self).run(.init(start: arguments, count: count), reply: $0)
        }
      }
      table.pointee.make_state = { function, initial, reply in
        answer(reply) { _ in handle(try object(function, as: Function.self).makeState(initial!.pointee)) }
      }
      table.pointee.copy_state = { state, reply in
        answer(reply) { _ in handle(try object(state, as: State.self).copy()) }
      }
      table.pointee.read_state = { state, reply in
        _ = answer(reply) { try object(state, as: State.self).array.pointee.give(as: "", to: $0) }
      }
      table.pointee.release = { Unmanaged<AnyObject>.fromOpaque($0!).release() }
      table.pointee.warn = { message in
        try? FileHandle.standardError.write(contentsOf: Data("pomona: \(String(cString: message!))\n".utf8))
      }
      return UnsafePointer(table)
    }()
  }
#endif
