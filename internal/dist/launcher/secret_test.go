//go:build linux

package launcher

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

const ours, theirs = secretVariable + "=0123456789abcdef", secretVariable + "=fedcba9876543210"

func TestPeersWithoutTheSecretGetNothingAndDisturbNoRank(t *testing.T) {
	p := newPlace(t).with(ours)
	root, first := p.start("a", 0, 3, long), p.start("a", 1, 3, long)
	time.Sleep(short)
	silent := p.send(nil)
	for range 3 + strangers {
		p.send(nil)
	}
	if got, err := io.ReadAll(silent); err != nil || len(got) > challengeBytes {
		t.Errorf("a silent peer got %d bytes and %v, want at most a challenge before it is dismissed", len(got), err)
	}
	for _, other := range []string{theirs, secretVariable + "="} {
		asFirst, asLast := p.with(other).start("a", 1, 3, short), p.with(other).start("a", 2, 3, short)
		asFirst("not this job's rank 0")
		asLast("not this job's rank 0")
	}
	p.start("a", 2, 3, long)("a:0")
	first("a:0")
	root("a:0")
}

// tap forwards one connection to p, and returns where it listens and what each side sends.
func (p place) tap() (place, func() (up, down []byte)) {
	listener, done := listen(p.T), make(chan struct{})
	var up, down bytes.Buffer
	root := p.send(nil)
	go func() {
		defer close(done)
		if rank, err := listener.Accept(); err == nil {
			defer rank.Close()
			go func() { _, _ = io.Copy(io.MultiWriter(&down, rank), root) }()
			_, _ = io.Copy(io.MultiWriter(&up, root), rank)
		}
	}()
	p.address = listener.Addr().String()
	return p, func() ([]byte, []byte) {
		<-done
		return up.Bytes(), down.Bytes()
	}
}

func TestARecordedHandoverIsOfNoUse(t *testing.T) {
	const name = "a-long-name-to-look-for"
	p := newPlace(t).with(ours)
	root := p.start(name, 0, 2, long)
	tapped, recording := p.tap()
	tapped.start(name, 1, 2, long)(name + ":0")
	root(name + ":0")
	up, down := recording()
	if wire := string(up) + string(down); strings.Contains(wire, name) || strings.Contains(wire, "0123456789abcdef") {
		t.Error("the id or the secret crossed the wire")
	}

	root = p.start(name, 0, 2, 2*short)
	if got, _ := io.ReadAll(p.send(up)); len(got) > challengeBytes {
		t.Errorf("a replayed rank got %d bytes", len(got))
	}
	root("did not arrive")

	server := listen(t)
	go func() {
		for conn, err := server.Accept(); err == nil; conn, err = server.Accept() {
			_, _ = conn.Write(down)
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	}()
	p.address = server.Addr().String()
	p.start(name, 1, 2, short)("not this job's rank 0")
}

func TestWhichJobsNeedASecret(t *testing.T) {
	newPlace(t)
	const (
		torchrun = "RANK=0 WORLD_SIZE=4 LOCAL_RANK=0 "
		openMPI  = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE="
		hydra    = "PMI_RANK=0 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS="
		srun     = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=0 SLURM_STEP_NUM_NODES="
	)
	for _, c := range []struct {
		host    string
		refused bool
		jobs    []string
	}{
		{"node1", false, []string{torchrun + "LOCAL_WORLD_SIZE=4", openMPI + "4", hydra + "4", srun + "1", srun + "2 " + ours, torchrun + ours}},
		{"node1", true, []string{torchrun, srun + "1 " + secretVariable + "=short"}},
		{loopback, false, []string{torchrun}},
		{loopback, true, []string{torchrun + "LOCAL_WORLD_SIZE=2", openMPI + "2", hydra + "2", srun + "2"}},
	} {
		for _, words := range c.jobs {
			j, err := Find(environment(words))
			if err != nil {
				t.Fatal(err)
			}
			if _, err := j.secret(c.host); (err != nil) != c.refused || err != nil && !strings.Contains(err.Error(), "export "+secretVariable) {
				t.Errorf("%s at %s: got %v", words, c.host, err)
			}
		}
	}
}

func TestASecretThatOthersCouldKnowIsNotUsed(t *testing.T) {
	j := newPlace(t).job("a", 0, 2)
	seen := map[string]bool{}
	for _, folder := range []string{"TMPDIR", "XDG_CACHE_HOME"} {
		secret, err := j.secret(loopback)
		if err != nil || seen[string(secret)] {
			t.Fatalf("got %v, or the same secret again", err)
		}
		seen[string(secret)] = true
		if err := os.Chmod(filepath.Join(os.Getenv(folder), fmt.Sprint("fusegraph-", os.Getuid(), ".secret")), 0o604); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := j.secret(loopback); err == nil || !strings.Contains(err.Error(), "not this user's alone") {
		t.Errorf("got %v", err)
	}
}

func TestOnlyTheGivenAddressIsBound(t *testing.T) {
	p := newPlace(t)
	ips := func() []netip.Addr { return []netip.Addr{netip.MustParseAddr("127.0.1.1")} }
	listener, err := p.job("a", 0, 2).listen("node1", ips(), 0)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if got := listener.Addr().(*net.TCPAddr).IP.String(); got != "127.0.1.1" {
		t.Errorf("it listens on %s", got)
	}
	if _, err := p.with("LOCAL_WORLD_SIZE=1").job("a", 0, 2).listen("node1", ips(), 0); err == nil || !strings.Contains(err.Error(), "other hosts cannot reach") {
		t.Errorf("got %v", err)
	}
}

// Each shell stands for an mpiexec, whose second rank is behind a wrapper.
func TestMPICHJobsOnOneHostDiffer(t *testing.T) {
	if j, _ := Find(os.Getenv); j != nil && j.Launcher == mpich {
		fmt.Printf("identity %q\n", j.identity())
		return
	}
	const script = `export PMI_SIZE=2 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=0; PMI_RANK=0 "$@"; PMI_RANK=1 sh -c '"$@"; true' sh "$@"; true`
	seen := map[string]int{}
	for range 2 {
		out, err := exec.CommandContext(t.Context(), "sh", "-c", script, "sh", os.Args[0], "-test.run", t.Name()).Output()
		if err != nil {
			t.Fatal(err)
		}
		for line := range strings.Lines(string(out)) {
			if strings.HasPrefix(line, "identity") {
				seen[line]++
			}
		}
	}
	for _, ranks := range seen {
		if ranks == 2 && len(seen) == 2 {
			return
		}
	}
	t.Errorf("got %v, want two identities with two ranks each", seen)
}
