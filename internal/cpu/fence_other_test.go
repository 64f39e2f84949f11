//go:build !linux

package cpu

import (
	"testing"

	"github.com/fusegraph/fusegraph/internal/base/mem"
)

func fenced(_ *testing.T, n int, _ bool) []byte { return mem.Alloc(n) }
