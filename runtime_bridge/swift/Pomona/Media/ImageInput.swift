// An image in a message, for a vision-language model.

import Foundation
internal import PomonaNative
import Synchronization

/// An image for a message. The engine resizes and normalizes it as the model's own processor does.
public struct ImageInput: Sendable, Equatable, Codable {
  /// Rows of 8-bit sRGB from the top down, with no padding. A fourth byte of a pixel is ignored.
  public let pixels: Data
  public let width, height: Int

  private let prepared = Prepared()

  private enum CodingKeys: CodingKey { case pixels, width, height }

  /// `pixels` has 3 or 4 bytes for each pixel. Any other size is an error when the image is used.
  public init(pixels: Data, width: Int, height: Int) {
    (self.pixels, self.width, self.height) = (pixels, width, height)
  }

  public static func == (a: Self, b: Self) -> Bool { (a.width, a.height, a.pixels) == (b.width, b.height, b.pixels) }

  /// The resized image, which is kept because each turn of a chat sends all of its images again.
  private final class Prepared: Sendable {
    struct Entry {
      weak var model: NativeModel?
      var image: NativeImage?
    }

    let entry = Mutex(Entry())
  }

  func native(for engine: Engine) throws -> NativeImage {
    guard width > 0, height > 0,
      let depth = [3, 4].first(where: { Double($0) * Double(width) * Double(height) == Double(pixels.count) })
    else { throw PomonaError("\(pixels.count) bytes do not make an RGB image of \(width) by \(height) pixels.") }
    return try prepared.entry.withLock { entry in
      if entry.model === engine.model, let image = entry.image { return image }
      let image = try pixels.withUnsafeBytes { bytes in
        let start = bytes.baseAddress!.assumingMemoryBound(to: UInt8.self)
        return try NativeImage { pomona_image_create(engine.pointer, start, width, height, depth, depth * width, $0) }
      }
      entry = .init(model: engine.model, image: image)
      return image
    }
  }
}

/// Owns a `PomonaImage`.
final class NativeImage: Sendable {
  nonisolated(unsafe) let pointer: OpaquePointer  // Any thread may use it.

  init(_ create: Creator<OpaquePointer>) throws { pointer = try take(create)! }
  deinit { pomona_image_free(pointer) }
}

#if canImport(ImageIO)
  import CoreGraphics
  import ImageIO

  extension ImageInput {
    /// What is transparent becomes white. A `CGImage` has no orientation, so it has to be upright.
    public init(_ image: CGImage) throws {
      let (width, height) = (image.width, image.height)
      guard let space = CGColorSpace(name: CGColorSpace.sRGB),
        let context = CGContext(
          data: nil, width: width, height: height, bitsPerComponent: 8, bytesPerRow: 4 * width, space: space,
          bitmapInfo: CGImageAlphaInfo.noneSkipLast.rawValue), let memory = context.data
      else { throw PomonaError("An image of \(width) by \(height) pixels cannot be drawn.") }
      let bounds = CGRect(x: 0, y: 0, width: width, height: height)
      context.setFillColor(red: 1, green: 1, blue: 1, alpha: 1)
      context.fill(bounds)
      context.draw(image, in: bounds)
      let pixels = withExtendedLifetime(context) { Data(bytes: memory, count: 4 * width * height) }
      self.init(pixels: pixels, width: width, height: height)
    }

    /// Reads a file that Image I/O decodes, such as JPEG, PNG or HEIC, and turns it upright.
    public init(contentsOf url: URL) throws {
      // With no size limit, a thumbnail is the whole image, with its EXIF orientation applied.
      let options = [
        kCGImageSourceCreateThumbnailFromImageAlways: true, kCGImageSourceCreateThumbnailWithTransform: true,
      ]
      guard let source = CGImageSourceCreateWithURL(url as CFURL, nil),
        let image = CGImageSourceCreateThumbnailAtIndex(source, 0, options as CFDictionary)
      else { throw PomonaError("\(url.path) cannot be read as an image.") }
      try self.init(image)
    }
  }
#endif
