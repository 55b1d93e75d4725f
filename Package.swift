// swift-tools-version: 6.2
// The runtime for apps. docs/shipping.md has the steps; the first is `make swift`, which links the wheels into build/.
import PackageDescription

// ExecuTorch's frameworks lack some of its headers, and mlx-swift has no C++ API. The wheels have both.
let wheels = Context.packageDirectory + "/build/wheels"
let headers = [
  "executorch/include", "executorch/include/executorch/runtime/core/portable_type/c10", "nlohmann_json/include",
  "mlx/include",
]
let native = "runtime_bridge/native"
let tests = "tests/runtime_bridge/swift"
let lifetimes = SwiftSetting.enableExperimentalFeature("Lifetimes")
let cxx: [CXXSetting] = [
  .define("C10_USING_CUSTOM_GENERATED_MACROS"),
  .unsafeFlags(["-I", "\(Context.packageDirectory)/\(native)"] + headers.flatMap { ["-isystem", "\(wheels)/\($0)"] }),
]

func link(_ libraries: [String], from folder: String) -> LinkerSetting {
  let path = "\(wheels)/\(folder)"
  return .unsafeFlags(["-L", path, "-Xlinker", "-rpath", "-Xlinker", path] + libraries.map { "-l\($0)" })
}

func allBut(_ folders: String...) -> [String] {
  ["blas.cpp", "c", "core", "coreai", "mlx_backend", "mlx_linkage", "python"].filter { !folders.contains($0) }
}

#if os(Linux)
  // For the tests: the wheel's ExecuTorch, and a module CoreAI that forwards to Apple's runtime in another process.
  let packages: [Package.Dependency] = []
  let executorch: [Target.Dependency] = []
  let linking = link(["executorch", "executorch_threadpool", "executorch_kernels_optimized"], from: "executorch/lib")
  let standIns: [Target] = [
    .target(
      name: "CoreAI", path: "\(tests)/CoreAI",
      swiftSettings: [
        lifetimes, .enableExperimentalFeature("AddressableParameters"), .enableExperimentalFeature("AddressableTypes"),
        // As Apple's is built, so that the lifetime checker sees no layouts. It warns that Linux's Foundation is not.
        .unsafeFlags(["-enable-library-evolution", "-suppress-warnings"]),
      ])
  ]
#else
  let packages: [Package.Dependency] = [.package(url: "https://github.com/pytorch/executorch", branch: "swiftpm-1.6.0")]
  let executorch: [Target.Dependency] = ["executorch", "kernels_optimized"].map {
    .product(name: $0, package: "executorch")
  }
  let linking = LinkerSetting.unsafeFlags(["-Xlinker", "-all_load"])  // Its kernels register in static initializers.
  let standIns: [Target] = []
#endif

let package = Package(
  name: "Pomona",
  platforms: [.iOS(.v18), .macOS(.v26)],
  products: [
    .library(name: "Pomona", targets: ["Pomona"]),
    .library(name: "PomonaMLX", targets: ["PomonaMLX"]),
    .executable(name: "generate", targets: ["generate"]),
  ],
  dependencies: packages,
  targets: standIns + [
    .target(
      name: "PomonaNative", dependencies: executorch, path: native, exclude: allBut("c", "core", "coreai"),
      publicHeadersPath: "c", cxxSettings: cxx, linkerSettings: [linking]),
    .target(
      name: "PomonaMLX", dependencies: ["PomonaNative"], path: native, exclude: allBut("mlx_backend", "mlx_linkage"),
      publicHeadersPath: "mlx_linkage", cxxSettings: cxx, linkerSettings: [link(["mlx"], from: "mlx/lib")]),
    .target(
      name: "CoreAIDriver", dependencies: ["PomonaNative"] + standIns.map { .target(name: $0.name) },
      path: "runtime_bridge/swift/CoreAIDriver", swiftSettings: [lifetimes]),
    .target(name: "Pomona", dependencies: ["PomonaNative", "CoreAIDriver"], path: "runtime_bridge/swift/Pomona"),
    .executableTarget(name: "generate", dependencies: ["Pomona", "PomonaMLX"], path: "examples/swift"),
    .target(name: "StockModule", dependencies: ["PomonaNative"], path: "\(tests)/StockModule", cxxSettings: cxx),
    .testTarget(
      name: "PomonaTests", dependencies: ["Pomona", "PomonaMLX", "StockModule"], path: "\(tests)/PomonaTests"),
  ],
  cxxLanguageStandard: .cxx20
)
