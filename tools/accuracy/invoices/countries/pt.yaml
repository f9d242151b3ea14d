locale: pt_PT
currency: EUR
tax_rates: [23, 6]
money_formats: ["{} €", "{} €", "{} EUR"]
date_formats: [y-MM-dd, dd/MM/y, dd-MM-y, "d 'de' MMMM 'de' y"]
invoice_numbers: ["FT {year}/1##", "FT A/2###", "FA {year}A/3##"]
order_numbers: ["ENC-#####", "NE{year}/###", "45000#####"]
tax_ids: ["50#######", "PT51#######", "50# ### ###"]
# The check digits of a Portuguese NIB are valid whenever the IBAN's own come to 50.
accounts: ["PT50 00## #### #### #### #### #"]
phones: ["22# ### ###", "+351 21# ### ###"]
banks: ["Banco do Vale Douro Sul, BIC BVDSPTPL", "Caixa de Ribamonte, BIC CXRMPTPL"]
registrations: ["Capital social: 5# 000,00 €"]
names: [Carvalhais, Monteverde, Gonçalves & Brito, Ribamar, Serrano, Alvorada, Magalhães, Vale Formoso]
vendors: ["{} Equipamentos, Lda.", "{} Informática, S.A.", "Papelaria {}, Unipessoal Lda."]
customers: ["Construções {}, S.A.", "Clínica {}, Lda.", "{} Têxteis, Lda.", "Transportes {}, S.A."]
streets: ["Rua das Oliveiras, 1##", "Av. da República, n.º 4#, 2.º Esq.", "Zona Industrial, Lote 2#"]
towns: [4100-320 Porto, 1050-191 Lisboa, 3030-175 Coimbra, 4705-002 Braga]
units: {piece: un., box: cx., hour: h, length: m}
goods:
  paper: Papel de cópia A4, 80 g
  toner: "Toner preto TK-5##"
  cable: Cabo de rede categoria 6
  monitor: "Monitor de 27 polegadas V###"
  chair: "Cadeira de escritório E## com costas em rede, apoio lombar regulável e rodas para pavimento duro"
  lamp: "Candeeiro de secretária L###"
  folders: Pastas de arquivo
  fitting: Mão de obra de instalação
  support: Manutenção preventiva dos postos de trabalho, incluindo atualizações e verificação das cópias de segurança
  training: Formação de utilizadores
  book: Livro de segurança no trabalho
labels:
  title: [FATURA, Fatura]
  number: [Fatura n.º, N.º da fatura, N.º do documento, Número]
  date: [Data, Data de emissão, Data da fatura]
  due: [Data de vencimento, Vencimento, Data limite de pagamento]
  order: [V/ Encomenda, N.º de encomenda, Requisição, Nota de encomenda]
  customer_number: [Cliente n.º, Cód. cliente]
  delivery: [Data de entrega, Data de carga]
  vendor: [Emitente, Fornecedor]
  customer: [Cliente, Exmo.(s) Sr.(s), Adquirente, Faturar a]
  ship_to: [Local de descarga, Morada de entrega]
  tax_id: [NIF, Contribuinte n.º, NIPC]
  customer_tax_id: [V/ Contribuinte, NIF do cliente]
  phone: [Tel., Telefone]
  account: [IBAN]
  position: [N.º, Linha]
  article: [Código, Artigo, Ref.ª]
  description: [Descrição, Designação]
  quantity: [Qtd., Quantidade, Quant.]
  unit: [Un., Unidade]
  unit_price: [Preço unitário, Pr. unit., Preço s/ IVA]
  tax_rate: [IVA, Taxa]
  amount: [Valor, Total, Valor líquido]
  subtotal: [Total sem IVA, Subtotal, Base tributável, Total líquido]
  tax: ["IVA {rate}%", "IVA à taxa de {rate}%", "Valor do IVA ({rate}%)"]
  tax_total: [Total de IVA]
  total: [Total, Total do documento, Total com IVA]
  prepaid: [Adiantamento, Valor já pago]
  balance: [Total a pagar, Valor em dívida]
  carried: [Transporte, Valor transportado]
  page: ["Página {page} de {pages}", "Pág. {page}/{pages}"]
  subject: ["Fatura n.º {number} de {date}", "Assunto: fatura {number}, emitida em {date}"]
  opening: ["Exmos. Senhores, discriminamos abaixo os bens e serviços fornecidos."]
  order_sentence: ["Conforme a vossa encomenda n.º {order}.", "Esta fatura refere-se à encomenda {order}."]
  due_sentence: ["Agradecemos o pagamento até {due}.", "Esta fatura vence em {due}."]
  terms_sentence: ["Condições de pagamento: {days} dias.", "Pagamento a {days} dias por transferência."]
  closing: [Com os melhores cumprimentos, Processado por programa certificado.]
