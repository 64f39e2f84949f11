package nvrtc

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/dltest"
)

func TestSearchPassesOverCompilersThatWillNotDo(t *testing.T) {
	install := func(minor, newest string) string {
		return dltest.Build(t, "testdata/mock.c", "libnvrtc.so.12", "-DMINOR="+minor, "-DNEWEST="+newest)
	}
	// No real compiler knows sm_777, so this machine's own cannot be taken for it.
	old, least, recent := install("3", "777"), install("4", "89"), install("8", "777")
	t.Setenv("FUSEGRAPH_CUDA_PATH", old+":"+least)
	_, err := find("sm_777")
	for _, part := range []string{
		old + "/libnvrtc.so.12 is version 12.3, and the kernels need 12.4 or later",
		least + "/libnvrtc.so.12 is version 12.4, which does not know sm_777", "pip install --upgrade",
	} {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want %q", err, part)
		}
	}
	t.Setenv("LD_LIBRARY_PATH", least+":"+recent)
	for arch, want := range map[string]string{"": least, "sm_90a": least, "sm_777": recent} {
		if l, err := find(arch); err != nil || filepath.Dir(l.path) != want {
			t.Errorf("for %q got %+v and %v, want the one in %s", arch, l, err, want)
		}
	}
}
