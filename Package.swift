// swift-tools-version: 6.2
// pomona's runtime for apps. In a checkout of main, run `make swift` first: it writes third_party/.
import Foundation
import PackageDescription

let root = Context.packageDirectory
let native = "runtime_bridge/native"
let lifetimes = SwiftSetting.enableExperimentalFeature("Lifetimes")
let cxx: [CXXSetting] = [
  .define("C10_USING_CUSTOM_GENERATED_MACROS"),
  .define("NDEBUG"),
  // Debug builds too: unoptimized, this code loads and decodes many times slower.
  .unsafeFlags(["-O2", "-I", "\(root)/\(native)", "-isystem", "\(root)/third_party/include"]),
]

/// What a target of these folders has to exclude. All of them share one root, as their include paths do.
func allBut(_ folders: String...) -> [String] {
  ((try? FileManager.default.contentsOfDirectory(atPath: "\(root)/\(native)")) ?? []).filter { !folders.contains($0) }
}

#if os(Linux)
  /// Linux is for tests. The libraries are those of the wheels, in the folders that LIBRARY_PATH lists.
  func link(_ libraries: String...) -> LinkerSetting {
    let folders = Context.environment["LIBRARY_PATH", default: ""].split(separator: ":").map(String.init)
    return .unsafeFlags(
      folders.flatMap { ["-L", $0, "-Xlinker", "-rpath", "-Xlinker", $0] } + libraries.map { "-l\($0)" })
  }

  let packages: [Package.Dependency] = []
  let executorch: [Target.Dependency] = []
  let executorchLinking = link("executorch", "executorch_threadpool", "executorch_kernels_optimized")
  let frameworks: [Target] = []
  let mlxLinking = [link("mlx")]
  let cpuKernelFlags = ["-fno-trapping-math", "-fopenmp-simd"]
  let linuxOnly: [String] = []
#else
  let packages: [Package.Dependency] = [.package(url: "https://github.com/pytorch/executorch", branch: "swiftpm-1.6.0")]
  let executorch: [Target.Dependency] = ["executorch", "kernels_optimized"].map {
    .product(name: $0, package: "executorch")
  }
  // Its kernels register in static initializers.
  let executorchLinking = LinkerSetting.unsafeFlags(["-Xlinker", "-all_load"])
  let frameworks: [Target] = [
    .binaryTarget(name: "LibMLX", path: "third_party/LibMLX.xcframework"),
    .binaryTarget(name: "LibJACCL", path: "third_party/LibJACCL.xcframework"),
  ]
  let mlxLinking: [LinkerSetting] = []
  let cpuKernelFlags: [String] = []
  let linuxOnly = ["mlx_backend/cpu"]
#endif

let textLibraries: [Target.Dependency] = [
  ("Tokenizers", "swift-transformers"), ("Hub", "swift-transformers"), ("Jinja", "swift-jinja"),
].map { .product(name: $0, package: $1, condition: .when(traits: ["Transformers"])) }

let package = Package(
  name: "Pomona",
  platforms: [.iOS(.v18), .macOS(.v26)],
  products: [
    .library(name: "Pomona", targets: ["Pomona"]),
    .library(name: "PomonaMLX", targets: ["PomonaMLX"]),
  ],
  traits: [
    .default(enabledTraits: ["Transformers", "StructuredOutput"]),
    .trait(name: "StructuredOutput", description: "Constrains answers to a schema, a regex or tools, with XGrammar."),
    .trait(name: "Transformers", description: "Tokenizes and renders chat templates with swift-transformers."),
  ],
  dependencies: packages + [
    .package(url: "https://github.com/huggingface/swift-transformers.git", .upToNextMinor(from: "1.3.3")),
    .package(url: "https://github.com/huggingface/swift-jinja.git", from: "2.4.2"),
    .package(url: "https://github.com/mlc-ai/xgrammar.git", exact: "0.2.9"),
  ],
  targets: frameworks + [
    .target(
      name: "PomonaNative", dependencies: executorch, path: native,
      exclude: allBut("c", "core", "coreai", "generation"),
      publicHeadersPath: "c", cxxSettings: cxx, linkerSettings: [executorchLinking, .linkedLibrary("z")]),
    .target(
      name: "PomonaMLX",
      dependencies: ["PomonaNative"] + frameworks.map { .target(name: $0.name, condition: .when(platforms: [.macOS])) },
      path: native, exclude: allBut("mlx_backend", "mlx_linkage") + linuxOnly, publicHeadersPath: "mlx_linkage",
      cxxSettings: cxx + [.unsafeFlags(cpuKernelFlags)], linkerSettings: mlxLinking),
    .target(
      name: "PomonaGrammar",
      dependencies: [
        "PomonaNative", .product(name: "XGrammar", package: "xgrammar", condition: .when(traits: ["StructuredOutput"])),
      ],
      path: "runtime_bridge/swift/Grammar",
      cxxSettings: cxx + [
        .headerSearchPath("private"),
        // With C++20's modules on, clang would ask for a built module XGrammar in place of its headers.
        .unsafeFlags(["-Xclang", "-fno-cxx-modules"]),
        .define("POMONA_XGRAMMAR", .when(traits: ["StructuredOutput"])),
      ]),
    .target(
      name: "CoreAIDriver", dependencies: ["PomonaNative"], path: "runtime_bridge/swift/CoreAIDriver",
      swiftSettings: [lifetimes]),
    .target(
      name: "Pomona", dependencies: ["PomonaNative", "CoreAIDriver", "PomonaGrammar"] + textLibraries,
      path: "runtime_bridge/swift/Pomona"),
  ],
  cxxLanguageStandard: .cxx20
)

// The published package ends here. A checkout also has the examples and the tests.

let tests = "tests/runtime_bridge/swift"
let bothBackends: [Target.Dependency] = ["Pomona", "PomonaMLX"]
package.targets += [
  .executableTarget(name: "generate", dependencies: bothBackends, path: "examples/swift/Generate"),
  .executableTarget(name: "chat", dependencies: bothBackends, path: "examples/swift/Chat"),
  .target(name: "ChatViewModel", dependencies: ["Pomona"], path: "examples/swift/ChatApp/ViewModel"),
  .executableTarget(name: "benchmark", dependencies: bothBackends, path: "benchmarks/swift"),
  .target(name: "PythonProcess", path: "\(tests)/PythonProcess"),
  .target(name: "StockModule", dependencies: ["PomonaNative"], path: "\(tests)/StockModule", cxxSettings: cxx),
  .testTarget(
    name: "PomonaTests",
    dependencies: bothBackends + ["ChatViewModel", "PomonaNative", "PythonProcess", "StockModule"],
    path: "\(tests)/PomonaTests"),
]

#if os(Linux)
  // A module CoreAI that forwards to Apple's runtime, in another process.
  package.targets.first { $0.name == "CoreAIDriver" }!.dependencies += ["CoreAI"]
  package.targets += [
    .target(
      name: "CoreAI", dependencies: ["PythonProcess"], path: "\(tests)/CoreAI",
      swiftSettings: [
        lifetimes, .enableExperimentalFeature("AddressableParameters"), .enableExperimentalFeature("AddressableTypes"),
        // As Apple's is built, so that the lifetime checker sees no layouts. It warns that Linux's Foundation is not.
        .unsafeFlags(["-enable-library-evolution", "-suppress-warnings"]),
      ])
  ]
#else
  package.targets += [
    .executableTarget(
      name: "ChatApp", dependencies: bothBackends + ["ChatViewModel"], path: "examples/swift/ChatApp/App")
  ]
#endif
