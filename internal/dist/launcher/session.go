package launcher

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
)

// A connection begins with a challenge from each side, and the joining rank's
// number. Both derive a key from those and the secret, and seal all that follows:
//
//	rank 0: challenge
//	rank r: challenge, r, an empty message
//	rank 0: an empty message; then, once all ranks are there, the id
//
// So neither the secret nor the id is on the wire, and a recording is of no use.

const challengeBytes = 32

// credentials are what the ranks of one job share.
type credentials struct {
	secret []byte
	job    string
}

// session is a connection whose messages only a holder of the credentials can write or read.
type session struct {
	net.Conn
	sealer   cipher.AEAD
	messages uint64 // both sides take turns, so one count serves
}

func (c credentials) session(conn net.Conn, opening []byte) (*session, error) {
	key, err := hkdf.Key(sha256.New, c.secret, opening, "fusegraph rendezvous 2\n"+c.job, 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	sealer, err := cipher.NewGCM(block)
	return &session{Conn: conn, sealer: sealer}, err
}

func (s *session) nonce() []byte {
	s.messages++
	return binary.BigEndian.AppendUint64(make([]byte, s.sealer.NonceSize()-8), s.messages)
}

func (s *session) send(message []byte) error {
	_, err := s.Write(s.sealer.Seal(nil, s.nonce(), message, nil))
	return err
}

func (s *session) receive(bytes int) ([]byte, error) {
	sealed, err := read(s, bytes+s.sealer.Overhead())
	if err != nil {
		return nil, err
	}
	return s.sealer.Open(nil, s.nonce(), sealed, nil)
}

func read(r io.Reader, bytes int) ([]byte, error) {
	message := make([]byte, bytes)
	_, err := io.ReadFull(r, message)
	return message, err
}

func challenge() []byte {
	b := make([]byte, challengeBytes)
	_, _ = rand.Read(b) // it never fails
	return b
}

// welcome is rank 0's side. A peer gets nothing that depends on the secret until it has shown that it knows it.
func (c credentials) welcome(conn net.Conn, size int) (s *session, rank int, err error) {
	mine := challenge()
	if _, err := conn.Write(mine); err != nil {
		return nil, 0, err
	}
	hello, err := read(conn, challengeBytes+4)
	if err != nil {
		return nil, 0, err
	}
	if rank = int(binary.BigEndian.Uint32(hello[challengeBytes:])); rank < 1 || rank >= size {
		return nil, 0, fmt.Errorf("there is no rank %d", rank)
	}
	if s, err = c.session(conn, slices.Concat(mine, hello)); err != nil {
		return nil, 0, err
	}
	if _, err := s.receive(0); err != nil {
		return nil, 0, err
	}
	return s, rank, s.send(nil)
}

// greet is the side of any other rank.
func (c credentials) greet(conn net.Conn, rank int) (*session, error) {
	theirs, err := read(conn, challengeBytes)
	if err != nil {
		return nil, err
	}
	hello := binary.BigEndian.AppendUint32(challenge(), uint32(rank))
	if _, err := conn.Write(hello); err != nil {
		return nil, err
	}
	s, err := c.session(conn, slices.Concat(theirs, hello))
	if err == nil {
		err = s.send(nil)
	}
	if err == nil {
		_, err = s.receive(0)
	}
	return s, err
}
