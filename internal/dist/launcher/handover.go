package launcher

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"
	"time"
)

const (
	// retryPause is the time between two attempts to reach rank 0.
	retryPause = 50 * time.Millisecond
	// greetingTime is how long a rank waits for what listens to prove that it is rank 0, before it tries again.
	greetingTime = 5 * time.Second
	// strangers is how many peers, beyond the job's own, may be yet to prove themselves. The earliest makes way.
	strangers = 256
)

// HandOver copies rank 0's id to that of every other rank, once all of them have called it.
func (j *Job) HandOver(id []byte, timeout time.Duration) error {
	host, port, err := j.address()
	if err != nil {
		return err
	}
	secret, err := j.secret(host)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	m := meeting{j, credentials{secret, j.identity()}}
	address := net.JoinHostPort(host, strconv.Itoa(port))
	if j.Rank > 0 {
		if err := m.fetch(ctx, address, id); err != nil {
			return fmt.Errorf("rank %d did not meet the other ranks at %s within %v: %w", j.Rank, address, timeout, err)
		}
		return nil
	}
	var listener net.Listener
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err == nil {
		listener, err = j.listen(host, ips, port)
	}
	if err != nil {
		return fmt.Errorf("rank 0 cannot wait for the others: %w; give every rank %s=HOST:PORT, with an address of rank 0's host and a free port", err, addressVariable)
	}
	conns, seen := m.admit(ctx, listener)
	// Ranks that started before this one time out before it, so those that never came are the cause.
	if missing := absent(j.Size, seen); missing != "" {
		return fmt.Errorf("%s did not arrive at %s within %v", missing, address, timeout)
	} else if gone := absent(j.Size, conns); gone != "" {
		return fmt.Errorf("%s came to %s, but left before the others arrived", gone, address)
	}
	for rank, conn := range conns {
		if err := conn.send(id); err != nil {
			return fmt.Errorf("rank %d left before the job began: %w", rank, err)
		}
	}
	return nil
}

// listen binds one of the addresses that rank 0's host was resolved to.
func (j *Job) listen(host string, ips []netip.Addr, port int) (listener net.Listener, err error) {
	if j.hosts == several && !isLoopback(host) {
		ips = slices.DeleteFunc(ips, netip.Addr.IsLoopback)
	}
	err = fmt.Errorf("on its own host, %s is a name for loopback, which other hosts cannot reach", host)
	for _, ip := range ips {
		network := "tcp6" // plain "tcp" would take a wildcard for both kinds
		if ip = ip.Unmap(); ip.Is4() {
			network = "tcp4"
		}
		if listener, err = net.Listen(network, netip.AddrPortFrom(ip, uint16(port)).String()); !errors.Is(err, syscall.EADDRNOTAVAIL) {
			break
		}
	}
	return listener, err
}

// meeting is one handover.
type meeting struct {
	*Job
	credentials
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
	conn *session
	left bool
}

// admit returns the ranks that are connected, and those that ever were, once all
// are or when ctx ends, which closes every connection. It closes the listener first,
// so that a rank which is quick to start the next handover cannot reach this one.
func (m meeting) admit(ctx context.Context, listener net.Listener) (conns map[int]*session, seen map[int]bool) {
	defer listener.Close()
	visits := make(chan visit)
	go func() {
		var dismissals []context.CancelFunc
		for ctx.Err() == nil {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil { // as when a peer gave up first, or files are short
				time.Sleep(retryPause)
				continue
			}
			unproven, dismiss := context.WithCancel(ctx)
			if dismissals = append(dismissals, dismiss); len(dismissals) > m.Size+strangers {
				dismissals[0]()
				dismissals = dismissals[1:]
			}
			go m.receive(ctx, unproven, conn, visits)
		}
	}()
	conns, seen = map[int]*session{}, map[int]bool{}
	for len(conns) < m.Size-1 {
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

// receive reports on one connection, if its peer proves to be a rank before unproven ends.
func (m meeting) receive(ctx, unproven context.Context, conn net.Conn, visits chan<- visit) {
	defer conn.Close()
	spare := context.AfterFunc(unproven, func() { _ = conn.Close() })
	s, rank, err := m.welcome(conn, m.Size)
	if !spare() || err != nil {
		return
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	report := func(left bool) {
		select {
		case visits <- visit{rank, s, left}:
		case <-ctx.Done():
		}
	}
	report(false)
	_, _ = read(conn, 1) // it says no more, so this returns when it leaves
	report(true)
}

// fetch keeps asking for the id, since rank 0 may start last, and another job may hold its port until then.
func (m meeting) fetch(ctx context.Context, address string, id []byte) (cause error) {
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err == nil {
			if cause = m.ask(ctx, conn, id); cause == nil {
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

func (m meeting) ask(ctx context.Context, conn net.Conn, id []byte) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	impatience := time.AfterFunc(greetingTime, func() { _ = conn.Close() })
	s, err := m.greet(conn, m.Rank)
	if impatience.Stop(); err != nil {
		return fmt.Errorf("what listens there is not this job's rank 0, or has another %s: %w", secretVariable, err)
	}
	given, err := s.receive(len(id))
	if err != nil {
		return fmt.Errorf("another rank is missing: %w", err)
	}
	copy(id, given)
	return nil
}
