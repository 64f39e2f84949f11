package launcher

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"time"
)

// Each other rank connects to rank 0, and sends the job's greeting and its own
// rank. Once all are connected, rank 0 replies with the greeting and the id.

// retryPause is the time between two attempts to reach rank 0.
const retryPause = 50 * time.Millisecond

// greeting identifies the protocol and the job. It keeps out accidents, and is no secret.
func (j *Job) greeting() []byte {
	sum := sha256.Sum256(fmt.Append(nil, "fusegraph rendezvous 1\n", j.name, j.Size))
	return sum[:]
}

// HandOver copies rank 0's id to that of every other rank, once all of them have called it.
func (j *Job) HandOver(id []byte, timeout time.Duration) error {
	host, port, err := j.address()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	address := net.JoinHostPort(host, strconv.Itoa(port))
	if j.Rank > 0 {
		if err := j.fetch(ctx, address, id); err != nil {
			return fmt.Errorf("rank %d did not meet the other ranks at %s within %v: %w", j.Rank, address, timeout, err)
		}
		return nil
	}
	if host != "localhost" && !net.ParseIP(host).IsLoopback() {
		address = fmt.Sprint(":", port) // a host's own name often resolves to loopback, on that host alone
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("rank 0 cannot wait for the others: %w; give every rank %s=HOST:PORT with a free port", err, addressVariable)
	}
	conns, seen := j.admit(ctx, listener)
	// Ranks that started before this one time out before it, so those that never came are the cause.
	if missing := absent(j.Size, seen); missing != "" {
		return fmt.Errorf("%s did not arrive at %s within %v", missing, address, timeout)
	} else if gone := absent(j.Size, conns); gone != "" {
		return fmt.Errorf("%s came to %s, but left before the others arrived", gone, address)
	}
	for rank, conn := range conns {
		if _, err := conn.Write(slices.Concat(j.greeting(), id)); err != nil {
			return fmt.Errorf("rank %d left before the job began: %w", rank, err)
		}
	}
	return nil
}

// absent names the ranks after 0 that are not present, if there are any.
func absent[V any](size int, present map[int]V) string {
	const shown = 16
	var ranks []int
	for rank := 1; rank < size; rank++ {
		if _, ok := present[rank]; !ok {
			ranks = append(ranks, rank)
		}
	}
	switch {
	case len(ranks) == 0:
		return ""
	case len(ranks) > shown:
		return fmt.Sprintf("ranks %v and %d more of %d", ranks[:shown], len(ranks)-shown, size)
	}
	return fmt.Sprintf("ranks %v of %d", ranks, size)
}

// visit says that a rank has arrived on a connection, or has left it.
type visit struct {
	rank int
	conn net.Conn
	left bool
}

// admit returns the ranks that are connected, and those that ever were, once all
// are or when ctx ends, which closes every connection. It closes the listener first,
// so that a rank which is quick to start the next handover cannot reach this one.
func (j *Job) admit(ctx context.Context, listener net.Listener) (conns map[int]net.Conn, seen map[int]bool) {
	defer listener.Close()
	visits := make(chan visit)
	go func() {
		for ctx.Err() == nil {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil { // as when a peer gave up first, or files are short
				time.Sleep(retryPause)
				continue
			}
			go j.receive(ctx, conn, visits)
		}
	}()
	conns, seen = map[int]net.Conn{}, map[int]bool{}
	for len(conns) < j.Size-1 {
		select {
		case <-ctx.Done():
			return conns, seen
		case v := <-visits:
			if seen[v.rank] = true; !v.left {
				conns[v.rank] = v.conn // in place of any that an earlier start of the job left behind
			} else if conns[v.rank] == v.conn {
				delete(conns, v.rank)
			}
		}
	}
	return conns, seen
}

// receive reports on one connection, unless it is a stranger's.
func (j *Job) receive(ctx context.Context, conn net.Conn, visits chan<- visit) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	body, err := j.read(conn, 4)
	if err != nil {
		return
	}
	rank := int(binary.BigEndian.Uint32(body))
	if rank < 1 || rank >= j.Size {
		return
	}
	report := func(left bool) {
		select {
		case visits <- visit{rank, conn, left}:
		case <-ctx.Done():
		}
	}
	report(false)
	_, _ = conn.Read(body) // it says no more, so this returns when it leaves
	report(true)
}

// read returns the n bytes that follow the job's greeting.
func (j *Job) read(conn net.Conn, n int) ([]byte, error) {
	message := make([]byte, sha256.Size+n)
	if _, err := io.ReadFull(conn, message); err != nil {
		return nil, err
	}
	body, ok := bytes.CutPrefix(message, j.greeting())
	if !ok {
		return nil, errors.New("it is not of this job")
	}
	return body, nil
}

// fetch keeps asking for the id, since rank 0 may start last, and another job may hold its port until then.
func (j *Job) fetch(ctx context.Context, address string, id []byte) (cause error) {
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err == nil {
			if cause = j.ask(ctx, conn, id); cause == nil {
				return nil
			}
		} else if cause == nil {
			cause = fmt.Errorf("rank 0 is not there: %w", err)
		}
		select {
		case <-ctx.Done():
			return cause
		case <-time.After(retryPause):
		}
	}
}

func (j *Job) ask(ctx context.Context, conn net.Conn, id []byte) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var body []byte
	_, err := conn.Write(binary.BigEndian.AppendUint32(j.greeting(), uint32(j.Rank)))
	if err == nil {
		body, err = j.read(conn, len(id))
	}
	if err != nil {
		return fmt.Errorf("another rank is missing, or what listens there is not this job's rank 0: %w", err)
	}
	copy(id, body)
	return nil
}
