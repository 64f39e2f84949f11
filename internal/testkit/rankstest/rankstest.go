// Package rankstest runs a test as several ranks. It starts them itself, as
// processes that share one GPU, unless a launcher has started the test binary.
package rankstest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/internal/dist/launcher"
)

// Run calls body in each of size ranks, and fails unless all pass. It skips the
// test without a GPU and NCCL, and under a launcher whose job has another size.
func Run(t *testing.T, size int, body func(rank int)) {
	t.Helper()
	RunSurvivors(t, size, size, body)
}

// RunSurvivors is Run, but only the first few ranks must pass. The others are then killed.
func RunSurvivors(t *testing.T, size, survivors int, body func(rank int)) {
	t.Helper()
	job, err := launcher.Find(os.Getenv)
	switch {
	case err != nil:
		t.Fatal(err)
	case cuda.Count() == 0:
		lack(t, "there is no GPU")
	case job == nil:
		start(t, size, survivors)
	case job.Size != size || survivors < size && os.Getenv(ownVariable) == "":
		t.Skipf("it needs %d ranks, of which it may kill %d", size, size-survivors)
	default:
		for _, f := range cuda.Diagnose() {
			if f.Err != nil {
				lack(t, f.Err.Error())
			}
		}
		body(job.Rank)
	}
}

func lack(t *testing.T, what string) {
	t.Helper()
	if os.Getenv("FUSEGRAPH_REQUIRE_GPU") == "1" {
		t.Fatal(what)
	}
	t.Skip(what)
}

// ownVariable is set in the ranks that this package starts.
const ownVariable = "FUSEGRAPH_TEST_RANK"

// start runs the test again as each rank.
func start(t *testing.T, size, survivors int) {
	ctx, kill := context.WithCancel(t.Context())
	defer kill()
	address, processes, logs := freeAddress(t), make([]*exec.Cmd, size), make([]bytes.Buffer, size)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	for rank := range size {
		p := exec.CommandContext(ctx, os.Args[0], "-test.v", "-test.timeout", "5m", "-test.run", pattern)
		// NCCL refuses two ranks on one GPU, unless it takes them for separate hosts.
		p.Env = append(os.Environ(), ownVariable+"=1", "FUSEGRAPH_RENDEZVOUS="+address,
			fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size), "LOCAL_RANK=0",
			fmt.Sprint("NCCL_HOSTID=rank", rank), "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_RAS_ENABLE=0")
		p.Stdout = io.MultiWriter(&logs[rank], t.Output())
		p.Stderr, processes[rank] = p.Stdout, p
		if err := p.Start(); err != nil {
			t.Fatal(err)
		}
	}
	for rank, p := range processes {
		if rank == survivors {
			kill()
		}
		if err := p.Wait(); rank < survivors && (err != nil || !strings.Contains(logs[rank].String(), ": "+t.Name()+" (")) {
			t.Errorf("rank %d did not pass: %v", rank, err)
		}
	}
	if strings.Contains(logs[0].String(), "--- SKIP: "+t.Name()+" (") {
		t.Skip("the ranks skipped it")
	}
}

// freeAddress returns a loopback address on which nothing listens.
func freeAddress(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return listener.Addr().String()
}
