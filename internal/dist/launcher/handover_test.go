package launcher

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"
)

const short, long = 200 * time.Millisecond, time.Minute

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// place is an address on loopback at which a test's ranks meet.
type place struct {
	*testing.T
	address string
	more    string // variables
}

func newPlace(t *testing.T) place {
	listener := listen(t)
	defer listener.Close()
	t.Setenv("TMPDIR", t.TempDir())
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	return place{T: t, address: listener.Addr().String()}
}

func (p place) with(variables string) place {
	p.more += " " + variables
	return p
}

func (p place) job(name string, rank, size int) *Job {
	j, err := Find(environment(fmt.Sprintf("TORCHELASTIC_RUN_ID=%s RANK=%d WORLD_SIZE=%d LOCAL_RANK=0 FUSEGRAPH_RENDEZVOUS=%s", name, rank, size, p.address) + p.more))
	if err != nil {
		p.Fatal(err)
	}
	return j
}

// start begins a rank's handover of the id "NAME:0", and returns a check of its id or its error.
func (p place) start(name string, rank, size int, timeout time.Duration) (want func(string)) {
	j, outcome := p.job(name, rank, size), make(chan string, 1)
	go func() {
		id := fmt.Append(nil, name, ":", rank)
		if err := j.HandOver(id, timeout); err != nil {
			outcome <- err.Error()
		} else {
			outcome <- string(id)
		}
	}()
	return func(part string) {
		p.Helper()
		if got := <-outcome; !strings.Contains(got, part) {
			p.Errorf("rank %d of job %s got %q, want %q", rank, name, got, part)
		}
	}
}

// send connects to rank 0, once that listens, and writes a message.
func (p place) send(message []byte) net.Conn {
	for deadline := time.Now().Add(long); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if conn, err := net.Dial("tcp", p.address); err == nil {
			p.Cleanup(func() { _ = conn.Close() })
			if _, err := conn.Write(message); err != nil {
				p.Fatal(err)
			}
			return conn
		}
	}
	p.Fatal("rank 0 never listened")
	return nil
}

// hello greets rank 0 as a rank of job "a" of 3, and then does nothing.
func (p place) hello(rank int) net.Conn {
	j, conn := p.job("a", 0, 3), p.send(nil)
	secret, err := j.secret(loopback)
	if err != nil {
		p.Fatal(err)
	}
	if _, err := (credentials{secret, j.identity()}).greet(conn, rank); (err == nil) != (rank == 1 || rank == 2) {
		p.Errorf("as rank %d, got %v", rank, err)
	}
	return conn
}

func TestRanksMayStartInAnyOrderAndMeetAgain(t *testing.T) {
	p := newPlace(t)
	for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}, {1, 0, 2}} {
		var checks []func(string)
		for _, rank := range order {
			checks = append(checks, p.start("a", rank, 3, long))
			time.Sleep(10 * time.Millisecond)
		}
		for _, want := range checks {
			want("a:0")
		}
	}
}

func TestStrayAndStalePeersAreIgnored(t *testing.T) {
	p := newPlace(t)
	root := p.start("a", 0, 3, long)
	p.send(nil)
	p.send([]byte(strings.Repeat("GET / HTTP/1.1\r\n", 9)))
	p.hello(3)
	p.hello(0)
	if err := p.hello(2).Close(); err != nil { // it died
		t.Fatal(err)
	}
	p.start("b", 1, 3, short)("not this job's rank 0")
	p.start("a", 1, 2, short)("not this job's rank 0")
	p.hello(1) // it hangs, and is started again
	time.Sleep(short)
	first := p.start("a", 1, 3, long)
	time.Sleep(short)
	p.start("a", 2, 3, long)("a:0")
	first("a:0")
	root("a:0")
}

func TestMissingRankIsAnErrorOnAll(t *testing.T) {
	p := newPlace(t)
	p.start("a", 1, 4, short)("rank 0 is not there")
	root, other := p.start("a", 0, 4, 3*short), p.start("a", 2, 4, 3*short)
	root("ranks [1 3] of 4 did not arrive at " + p.address)
	other("another rank is missing")

	root = p.start("a", 0, 3, 4*short)
	p.start("a", 1, 3, short)("did not meet")
	time.Sleep(short) // for rank 0 to see it leave
	p.start("a", 2, 3, 5*short)("did not meet")
	root("of 3 came to " + p.address + ", but left")
}

func TestPortThatAnotherProgramHolds(t *testing.T) {
	p := newPlace(t)
	p.address = listen(t).Addr().String()
	p.start("a", 0, 2, long)("FUSEGRAPH_RENDEZVOUS")
	p.start("a", 1, 2, short)("not this job's rank 0")
}
