// Package csrc embeds fusegraph's hand-written CUDA C++, which is compiled at run time.
package csrc

import "embed"

// Files holds every header, by the name that kernels include it under.
//
//go:embed */*.cuh
var Files embed.FS
