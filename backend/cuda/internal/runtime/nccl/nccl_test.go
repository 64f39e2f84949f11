package nccl

import (
	"errors"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/dl"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/dltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// mock is the controls of testdata/mock.c.
var mock struct{ reset, loseRank, aborts, events, brokenRule dl.Func }

func loadMock(t *testing.T) {
	t.Helper()
	if mock.reset.Name != "" {
		return
	}
	t.Setenv("FUSEGRAPH_CUDA_PATH", dltest.Build(t, "testdata/mock.c", "libnccl.so.2"))
	lib, err := dl.Open(dl.Spec{Files: []string{"libnccl.so.2"}})
	if err == nil {
		err = errors.Join(load(), lib.Bind(map[string]*dl.Func{
			"mockReset": &mock.reset, "mockLoseRank": &mock.loseRank, "mockAborts": &mock.aborts, "mockEvents": &mock.events, "mockBrokenRule": &mock.brokenRule,
		}))
	}
	if err != nil {
		t.Fatal(err)
	}
}

// thread is a context without a card.
type thread struct{}

func (thread) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return f()
}

// job is the life of rank 2 of 4: it joins, queues each kind of collective in a group of 3, waits for its kernels and closes.
func job(timeout time.Duration, kernels func(*World) error) error {
	w, err := Join(thread{}, ID{}, 2, 4, timeout)
	if err != nil {
		return err
	}
	err = w.Within(timeout, func() error {
		for _, op := range []graph.Op{graph.AllReduce, graph.AllGather, graph.ReduceScatter, graph.Exchange} {
			c, err := w.Comm([]int{1, 2, 3})
			if err != nil {
				return err
			}
			b := &plan.Buffer{DType: graph.F32, Len: 4}
			if err := c.Queue(0, &plan.Collective{Op: op, Comm: graph.Comm{Shift: 1}, In: b, Out: b}, 0, 0); err != nil {
				return err
			}
			if done := dl.GoString(mock.events.Call()); !strings.HasSuffix(done, string(op)) {
				return errors.New("Queue returned before the collective was on the stream")
			}
		}
		return kernels(w)
	})
	if err != nil && !errors.Is(w.Within(timeout, func() error { return nil }), err) {
		err = errors.New("the world outlived a failure")
	}
	return errors.Join(err, w.Close(timeout))
}

// spin stands for a kernel that waits for another rank until it is aborted.
func spin(*World) error {
	for int32(mock.aborts.Call()) == 0 {
		time.Sleep(time.Millisecond)
	}
	return nil
}

func TestEveryOutcomeFollowsTheGuide(t *testing.T) {
	loadMock(t)
	const queued, late, lost = "init split all_reduce all_gather reduce_scatter exchange ", "waited 500ms for the other ranks", "a remote process exited"
	for name, c := range map[string]struct {
		stalls, fails string
		kernels       func(*World) error
		err, events   string
	}{
		"success":                {events: queued + "finalize destroy finalize destroy"},
		"a rank never joins":     {stalls: "init", err: late, events: "abort"},
		"a rank never splits":    {stalls: "split", err: late, events: "init abort abort"},
		"a rank never connects":  {stalls: "all_gather", err: late, events: "init split all_reduce abort abort"},
		"a rank never closes":    {stalls: "finalize", err: late, events: queued + "abort abort"},
		"a kernel never ends":    {kernels: spin, err: late, events: queued + "abort abort"},
		"joining fails":          {fails: "init", err: lost, events: "abort"},
		"splitting fails":        {fails: "split", err: lost, events: "init abort abort"},
		"an exchange fails":      {fails: "exchange", err: lost, events: "init split all_reduce all_gather reduce_scatter abort abort"},
		"closing fails":          {fails: "finalize", err: lost, events: queued + "abort abort"},
		"a rank dies in a run":   {kernels: func(w *World) error { mock.loseRank.Call(); return spin(w) }, err: lost, events: queued + "abort abort"},
		"a kernel ends too soon": {kernels: func(*World) error { mock.loseRank.Call(); return nil }, err: lost, events: queued + "abort abort"},
		"this rank leaves":       {kernels: func(w *World) error { w.Abort(errors.New("no luck")); return nil }, err: "no luck", events: queued + "abort abort"},
	} {
		t.Run(name, func(t *testing.T) {
			mock.reset.Call(uintptr(unsafe.Pointer(dl.CString(c.stalls))), uintptr(unsafe.Pointer(dl.CString(c.fails))))
			timeout := time.Minute
			if c.err == late {
				timeout = 500 * time.Millisecond
			}
			if c.kernels == nil {
				c.kernels = func(*World) error { return nil }
			}
			if err := job(timeout, c.kernels); (err == nil) != (c.err == "") || err != nil && !strings.Contains(err.Error(), c.err) {
				t.Errorf("got the error %v, want %q", err, c.err)
			}
			if got := dl.GoString(mock.events.Call()); got != c.events {
				t.Errorf("the library did %q, want %q", got, c.events)
			}
			if rule := dl.GoString(mock.brokenRule.Call()); rule != "" {
				t.Error(rule)
			}
		})
	}
}
