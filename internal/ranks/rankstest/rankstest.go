// Package rankstest runs a test as several processes that share one GPU, as a launcher would.
package rankstest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/fusegraph/fusegraph/backend/cuda"
)

// child names the test that a process was started for.
const child = "FUSEGRAPH_TEST_RANK_OF"

// limit ends ranks that hang.
const limit = 3 * time.Minute

// Run starts the test again as each of size ranks, in which it calls body. It
// fails unless all pass. Without a GPU and NCCL it skips the test.
func Run(t *testing.T, size int, body func(rank int)) {
	t.Helper()
	RunSurvivors(t, size, size, body)
}

// RunSurvivors is Run, but only the first few ranks must pass. The others are then killed.
func RunSurvivors(t *testing.T, size, survivors int, body func(rank int)) {
	t.Helper()
	if strings.HasPrefix(t.Name()+"/", os.Getenv(child)+"/") {
		rank, err := strconv.Atoi(os.Getenv("RANK"))
		if err != nil {
			t.Fatal(err)
		}
		body(rank)
		return
	}
	needNCCL(t)
	ctx, kill := context.WithTimeout(t.Context(), limit)
	defer kill()
	address, processes, logs := FreeAddress(t), make([]*exec.Cmd, size), make([]bytes.Buffer, size)
	for rank := range size {
		p := exec.CommandContext(ctx, os.Args[0], "-test.v", "-test.run", pattern(t.Name()))
		// NCCL refuses two ranks on one GPU, unless it takes them for separate hosts.
		p.Env = append(os.Environ(), child+"="+t.Name(), "FUSEGRAPH_RENDEZVOUS="+address,
			fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size), "LOCAL_RANK=0",
			fmt.Sprint("NCCL_HOSTID=rank", rank), "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_RAS_ENABLE=0")
		p.Stdout, p.Stderr, processes[rank] = &logs[rank], &logs[rank], p
		if err := p.Start(); err != nil {
			t.Fatal(err)
		}
	}
	for rank, p := range processes {
		if rank == survivors {
			kill()
		}
		err := p.Wait()
		if passed := err == nil && strings.Contains(logs[rank].String(), "--- PASS: "+t.Name()+" "); !passed && rank < survivors {
			t.Errorf("rank %d did not pass: %v", rank, err)
		}
		t.Logf("rank %d:\n%s", rank, &logs[rank])
	}
}

func pattern(test string) string {
	return "^" + strings.ReplaceAll(regexp.QuoteMeta(test), "/", "$/^") + "$"
}

func needNCCL(t *testing.T) {
	t.Helper()
	if err := missing(); err != nil && os.Getenv("FUSEGRAPH_REQUIRE_GPU") == "1" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip(err)
	}
}

var missing = sync.OnceValue(func() error {
	if cuda.Count() == 0 {
		return errors.New("there is no GPU")
	}
	for _, f := range cuda.Diagnose() {
		if f.Err != nil {
			return f.Err
		}
	}
	return nil
})

// FreeAddress returns a loopback address on which nothing listens.
func FreeAddress(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return listener.Addr().String()
}
