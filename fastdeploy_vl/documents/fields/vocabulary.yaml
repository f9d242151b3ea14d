# The labels that documents put beside their values, in nine languages. To add a language, add its lines.
#
# Entries are parted by commas. Case, accents, spaces and punctuation do not count.
# {name} stands for each of that language's `parts` of this name, and "all" holds for every language.
# A label that begins with ~ is loose: it may mean something else, so any other label outranks it.

parts:
  "no":
    all: "#, no, nr, n°, num"
    en: number, id
    de: nummer
    fr: numéro
    es: número, núm, nro
    it: numero, n
    nl: nummer
    pt: número, n
    zh: 号, 号码, 编号, 號碼, 編號
    ja: 番号
  sum:
    en: total, amount, amt, total amount, sum, invoice total, invoice amount, total price, value, total value, subtotal
    de: summe, gesamt, betrag, gesamtbetrag, gesamtsumme, rechnungsbetrag, rechnungssumme, gesamtpreis, zwischensumme, endbetrag, total, warenwert, wert
    fr: total, montant, montant total, sous-total, prix total, total général, base
    es: total, importe, importe total, monto, subtotal, suma
    it: totale, importo, importo totale, subtotale
    nl: totaal, bedrag, totaalbedrag, subtotaal, factuurbedrag
    pt: total, valor, valor total, montante, subtotal
    zh: 合计, 金额, 总计, 总额, 总金额, 合计金额, 小计, 合計, 金額, 總計
    ja: 合計, 金額, 合計金額, 小計, 請求金額, ご請求金額, 総額
  net:
    en: net
    de: netto
    fr: ht, hors taxes, hors taxe, htva, net ht
    es: neto, imponible
    it: netto, imponibile
    nl: netto, excl
    pt: líquido, ilíquido
    zh: 不含税, 未税, 税前, 未稅
    ja: 税抜, 税抜き, 税別
  gross:
    en: gross
    de: brutto
    fr: ttc, tvac, toutes taxes comprises
    it: lordo, ivato
    nl: bruto, incl
    zh: 含税, 含稅
    ja: 税込, 税込み
  without:
    en: excl, excluding, ex, exc, before, without, no, net of
    de: ohne, exkl, excl, zzgl, vor
    fr: hors, avant
    es: sin, antes de
    it: senza, escl, al netto
    nl: excl, exclusief, ex, zonder
    pt: sem, s
  with:
    en: incl, including, inc, with, after
    de: inkl, incl, mit, inklusive, einschl
    fr: avec
    es: con
    it: con, incl
    nl: incl, inclusief, met
    pt: com, c
  tax:
    en: tax, taxes, vat, gst, hst, pst, qst, cgst, sgst, igst, sales tax
    de: ust, mwst, umsatzsteuer, mehrwertsteuer, steuer, steuern, ges mwst, gesetzl mwst
    fr: tva, taxes, taxe, tps/tvq
    es: iva, impuesto, impuestos, igic
    it: iva, imposta, imposte
    nl: btw, omzetbelasting
    pt: iva, imposto, impostos
    zh: 税额, 增值税, 税金, 增值税额, 稅額, 營業稅
    ja: 消費税, 消費税等, 消費税額, 税額, 内消費税, うち消費税
  of:
    en: of
    de: der, von
    fr: de, de la, du, des, d
    es: de, del, de la
    it: di, del, della, dell
    nl: van
    pt: de, da, do
  invoice:
    en: invoice, tax invoice, bill, credit note, receipt
    de: rechnung, rechnungs, handelsrechnung, gutschrift, gutschrifts, rechnungskorrektur, beleg, re
    fr: facture, avoir
    es: factura
    it: fattura
    nl: factuur, creditnota
    pt: fatura, factura, nota fiscal, fatura-recibo
    zh: 发票, 账单, 發票
    ja: 請求書, 請求
  order:
    en: order, purchase order, po, your order, customer po, your po, customer order
    de: bestell, bestellung, ihre bestellung, ihre bestell
    fr: commande, bon de commande, votre commande, bc
    es: pedido, orden de compra, su pedido
    it: ordine, vostro ordine, vs ordine, ordine d'acquisto
    nl: order, bestel, inkooporder, uw order, po, bestelling
    pt: encomenda, pedido, ordem de compra, nota de encomenda, requisição, pedido de compra
    zh: 订单, 采购订单, 采购单, 訂單
    ja: 注文, 発注, ご注文, 注文書, 発注書
  customer:
    en: customer, client, buyer
    de: kunde, kunden, käufer, debitor
    fr: client, acheteur
    es: cliente
    it: cliente
    nl: klant, debiteur, debiteuren, relatie
    pt: cliente
    zh: 客户, 客戶
    ja: お客様, 顧客, 得意先
  name:
    en: name
    de: name
    fr: nom
    es: nombre
    it: nome
    nl: naam
    pt: nome
    zh: 名称
    ja: 名
  date:
    en: date
    de: datum
    fr: date
    es: fecha
    it: data
    nl: datum
    pt: data
    zh: 日期
    ja: 日, 日付
  tax_id:
    en: vat {no}, vat reg {no}, vat registration {no}, vat reg, vat registration, vatin, gstin, gst {no}, tax id, tax {no}, ein, abn
    de: ust-id, ust-id {no}, ust-ident {no}, umsatzsteuer-id, umsatzsteuer-identifikations {no}, uid, uid {no}, mwst {no}, ust {no}
    fr: "{no} tva, {no} de tva, tva intracommunautaire, tva intracom, {no} tva intracommunautaire, {no} de tva intracommunautaire, {no} tva intracom, {no} tva intra, identifiant tva"
    es: nif, cif, nif/cif, cif/nif, nif-iva, rfc, cuit, ruc, rut, nit
    it: partita iva, p iva, p iva/cf, cf/p iva, cf e p iva, p iva e cf, part iva
    nl: btw {no}, btw-id, btw-identificatie {no}
    pt: nif, nipc, contribuinte, contribuinte {no}, {no} contribuinte, {no} de contribuinte, cnpj
    zh: 纳税人识别号, 统一社会信用代码, 统一社会信用代码/纳税人识别号, 税号, 統一編號
    ja: 登録番号, 適格請求書発行事業者登録番号, 事業者登録番号
  your:
    en: your
    de: ihre, ihr
    fr: votre
    es: su
    it: vostra, vs
    nl: uw
    pt: seu, v

# A field has the concept that has its name or title as a label, or as one of its `names`.
concepts:
  invoice_number:
    kind: code
    names: invoice id, document number, number, invoice ref
    all: "{invoice} {no}, {no} {invoice}, {no} {of} {invoice}, ~{invoice}"
    en: invoice reference, invoice ref, document {no}
    it: "{no} documento, documento {no}"
    pt: "{no} documento, documento {no}"
  # At the start of a phrase, this stands in for the invoice's number.
  bare_number:
    kind: code
    all: "~{no}"
  invoice_date:
    kind: date
    all: "{invoice} {date}, {date} {invoice}, {date} {of} {invoice}, ~{date}"
    en: issue date, date of issue, date issued, issued, issued on, billing date, document date, ~dated, ~created
    de: ausstellungsdatum, ausgestellt am
    fr: date d'émission, date de facturation, émise le, émis le
    es: fecha de emisión, fecha de expedición, fecha emisión, fecha expedición
    it: data di emissione, data emissione, data documento, emessa il
    nl: uitgiftedatum, datum van uitgifte
    pt: data de emissão, data emissão, emissão, emitida em, data do documento
    zh: 开票日期, 开具日期, 開票日期
    ja: 発行日, 発行年月日, 請求年月日
  due_date:
    kind: date
    context: pay, payable, payment, due, remit, zahlbar, zahlen, zahlung, überweisen, überweise, fällig, payer, régler, règlement, paiement, pagar, pago, abonar, pagare, pagamento, versare, saldare, betalen, betaling, voldoen, overmaken, maken, pague, liquidar, 付款, 支付, 汇款, 款项, お支払, 振込, 振り込み
    en: due date, date due, payment due, payment due date, due, due on, due by, pay by, payable by, payment until, payment by
    de: fälligkeitsdatum, fälligkeit, fällig, fällig am, fällig bis, zahlbar bis, zahlungsziel, zahlungsfrist, zahlungstermin
    fr: échéance, date d'échéance, date limite de paiement, date limite de règlement, à payer avant, à régler avant, date échéance
    es: vencimiento, fecha de vencimiento, fecha vencimiento, fecha vto, vence, fecha límite de pago
    it: scadenza, data di scadenza, data scadenza, scadenza pagamento, da pagare entro
    nl: vervaldatum, vervaldag, uiterste betaaldatum, te betalen voor, betalen voor
    pt: vencimento, data de vencimento, data vencimento, data limite de pagamento, pagar até
    zh: 到期日, 到期日期, 付款期限, 付款截止日, 付款截止日期, 付款到期日
    ja: 支払期限, お支払期限, お支払い期限, 支払期日, お支払期日, 支払期限日, 振込期限, お振込期限, 支払い期限
  po_number:
    kind: code
    all: "{order} {no}, {no} {order}, {no} {of} {order}, {your} {order}, ~{order}"
    en: purchase order, order reference, order ref, po reference
    de: ~auftrags {no}, ~ihr auftrag
    fr: référence commande, réf commande, bon de commande
    es: orden de compra
    it: rif ordine, riferimento ordine
  reference:
    kind: code
    en: reference, ref, your reference, your ref, our reference, payment reference
    de: referenz, ihr zeichen, unser zeichen, ihre referenz, verwendungszweck
    fr: référence, réf, votre référence
    es: referencia, su referencia
    it: riferimento, rif
    nl: referentie, kenmerk, uw referentie, uw kenmerk, betalingskenmerk
    pt: referência
  customer_number:
    kind: code
    all: "{customer} {no}, {no} {customer}, {no} {of} {customer}"
    de: ihre kunden {no}, kd {no}
    fr: code client, réf client
    es: código de cliente, código cliente
    it: codice cliente
    pt: código do cliente, código de cliente
    ja: 顧客コード
  account_number:
    kind: code
    en: account {no}, acct {no}, a/c {no}, ~account
    de: konto {no}, ~konto
    fr: "{no} de compte, ~compte"
    es: "{no} de cuenta, ~cuenta"
    it: "{no} conto, ~conto"
    nl: rekening {no}
    pt: "{no} {of} conta, ~conta"
    zh: 账号, 银行账号
    ja: 口座番号
  delivery_date:
    kind: date
    en: delivery date, date of delivery, ship date, shipping date, service date, date of supply, delivered, delivered on, supply date
    de: lieferdatum, leistungsdatum, liefer- und leistungsdatum, liefer-/leistungsdatum, geliefert am, lieferung vom
    fr: date de livraison, livraison, livré le, date de prestation, date de la prestation
    es: fecha de entrega, fecha de operación, fecha entrega
    it: data di consegna, data consegna
    nl: leverdatum, leveringsdatum, afleverdatum
    pt: data de entrega
    zh: 交货日期, 发货日期
    ja: 納品日, 取引日
  order_date:
    kind: date
    all: "{order} {date}, {date} {order}, {date} {of} {order}"
  period:
    kind: text
    en: period, service period, billing period, statement period
    de: zeitraum, leistungszeitraum, abrechnungszeitraum
    fr: période
    es: período
    it: periodo
    nl: periode
    pt: período
    zh: 期间
    ja: 期間, 対象期間
  vendor:
    kind: name
    names: issuer, merchant, company, biller, payee
    en: vendor, seller, supplier, provider, from, bill from, billed from, billed by, invoice from, sold by, issued by, ~pay to, ~payable to
    de: verkäufer, lieferant, rechnungssteller, rechnungsersteller, aussteller, absender, von, auftragnehmer, leistungserbringer
    fr: vendeur, fournisseur, émetteur, prestataire, de, facturé par
    es: vendedor, proveedor, emisor, de, datos del emisor, datos del proveedor
    it: fornitore, venditore, cedente, cedente/prestatore, mittente, emittente, da
    nl: leverancier, verkoper, afzender, van
    pt: fornecedor, emitente, vendedor, prestador, prestador de serviços, de
    zh: 销售方, 销售方名称, 销方, 销货单位, 供货方, 卖方, 供应商, 开票方, 收款方, 销售方信息, 賣方
    ja: 発行者, 請求元, 発行元, 販売者
  customer:
    kind: name
    names: recipient
    all: "{customer} {name}, {name} {customer}, {name} {of} {customer}"
    en: customer, client, buyer, purchaser, bill to, billed to, invoice to, invoiced to, sold to, issued to, to, ~billing address, ~invoice address, ~invoice for, ~recipient
    de: kunde, käufer, rechnungsempfänger, empfänger, rechnung an, an, auftraggeber, leistungsempfänger, käufer/leistungsempfänger, ~rechnungsadresse, ~rechnungsanschrift
    fr: client, acheteur, facturé à, facturer à, destinataire, adressé à, à, ~adresse de facturation
    es: cliente, comprador, facturar a, factura a, facturado a, destinatario, receptor, para, datos del cliente, ~dirección de facturación
    it: cliente, acquirente, destinatario, intestatario, cessionario, cessionario/committente, committente, fatturare a, intestata a, spett le, spettabile, ~indirizzo di fatturazione
    nl: klant, koper, afnemer, aan, factuur aan, debiteur, ~factuuradres
    pt: cliente, comprador, adquirente, destinatário, faturar a, faturado a, tomador, tomador de serviços, para, exmo(s) sr(s), exmos senhores, dados do cliente
    zh: 购买方, 购买方名称, 购方, 购货单位, 购货方, 买方, 客户, 付款方, 致, 购买方信息, 收票方, 買方, 買受人, 客戶
    ja: 請求先, ご請求先, 宛先, 宛名, お客様, 得意先
  ship_to:
    kind: name
    en: ship to, shipped to, deliver to, delivery address, shipping address, service address, remit to
    de: lieferadresse, lieferanschrift, warenempfänger, lieferung an
    fr: adresse de livraison, livré à, livrer à
    es: enviar a, dirección de envío, dirección de entrega
    it: destinazione, indirizzo di consegna, luogo di consegna
    nl: afleveradres, verzendadres
    pt: morada de entrega, local de entrega, endereço de entrega
    zh: 收货地址, 收货方
    ja: 納品先, 配送先
  name:
    kind: name
    en: name, company name
    de: name, firma
    fr: nom, raison sociale
    es: nombre, razón social
    it: nome, denominazione, ragione sociale
    nl: naam, bedrijfsnaam
    pt: nome, razão social
    zh: 名称, 名稱, 姓名
    ja: 名称, 氏名, 会社名
  account_holder:
    kind: name
    en: account holder, account name, beneficiary
    de: kontoinhaber, inhaber
    fr: titulaire, titulaire du compte, bénéficiaire
    es: titular, beneficiario
    it: intestato a, beneficiario
    nl: t n v, ten name van, rekeninghouder
    pt: titular, beneficiário
    zh: 户名, 账户名称
    ja: 口座名義, 名義
  address:
    kind: text
    en: address
    de: adresse, anschrift
    fr: adresse
    es: dirección, domicilio
    it: indirizzo
    nl: adres
    pt: morada, endereço
    zh: 地址
    ja: 住所
  subtotal:
    kind: number
    all: "{sum} {net}, {net} {sum}, {sum} {without} {tax}, ~{net}"
    en: subtotal, taxable amount, ~total, ~items total
    de: zwischensumme, steuerbasisbetrag, ~positionssumme, ~summe, ~gesamt, ~warenwert
    fr: sous-total
    es: subtotal, base imponible, b imponible, total base imponible, ~base
    it: subtotale, imponibile, totale imponibile, totale iva esclusa, ~totale
    nl: subtotaal, ~totaal
    pt: subtotal, base tributável, valor tributável, incidência, base de incidência, total sem impostos
    zh: 小计, 小計, ~合计, ~金额合计, ~合计金额
    ja: 小計
  tax:
    kind: number
    all: "{sum} {tax}, {tax} {sum}, {sum} {of} {tax}, ~{tax}, ~{with} {tax}"
    de: ~zzgl {tax}, ~zuzügl {tax}, ~zuzüglich {tax}, ~enthaltene {tax}, ~davon {tax}, steuerbetrag
    fr: ~dont {tax}
    es: ~cuota {tax}, ~cuota de {tax}
    en: ~plus {tax}
  total:
    kind: number
    all: "{sum} {gross}, {gross} {sum}, {sum} {with} {tax}, ~{gross}"
    en: grand total, invoice total, total invoice, invoice amount, invoice amt, total amount, ~total, ~totals, ~total price, ~amount
    de: gesamtbetrag, gesamtsumme, rechnungsbetrag, rechnungssumme, endbetrag, endsumme, ~gesamt, ~summe, ~total, ~gesamtpreis
    fr: montant total, total général, total facture, ~total
    es: total factura, importe total, total de la factura, total iva incluido, ~total
    it: totale fattura, totale documento, importo totale, totale complessivo, totale iva inclusa, ~totale
    nl: totaalbedrag, factuurbedrag, factuurtotaal, eindtotaal, ~totaal
    pt: valor total, total geral, total da fatura, total do documento, total documento, valor total da nota, ~total
    zh: 价税合计, 小写, 总计, 总金额, 總計, ~合计, ~合计金额, ~合計
    ja: 合計金額, 総計, 総合計, 総額, ~合計
  amount_due:
    kind: number
    en: amount due, balance due, total due, amount payable, total payable, total to pay, to pay, total amount due, amount to pay, please pay, ~balance, ~new balance
    de: zahlbetrag, zu zahlen, zu zahlender betrag, fälliger betrag, offener betrag, restbetrag, noch zu zahlen, zahlungsbetrag
    fr: net à payer, total à payer, reste à payer, montant dû, à payer, solde dû, montant à payer, solde à payer, reste dû
    es: total a pagar, a pagar, importe a pagar, saldo pendiente, pendiente de pago, importe pendiente
    it: totale da pagare, netto a pagare, da pagare, importo dovuto, totale dovuto, saldo da pagare, totale a pagare
    nl: te betalen, totaal te betalen, nog te betalen, te voldoen, totaal te voldoen, openstaand bedrag, te betalen bedrag
    pt: total a pagar, valor a pagar, a pagar, saldo a pagar, valor em dívida
    zh: 应付金额, 应付总额, 应付余额, 应付合计, 應付金額
    ja: ご請求金額, 請求金額, 御請求額, ご請求額, 御請求金額, 請求額, お支払金額, 差引請求額, 今回ご請求額
  paid:
    kind: number
    en: paid, amount paid, prepaid, prepayment, deposit paid, deposit received, payments, payment received, advance payment
    de: anzahlung, anzahlungen, bereits bezahlt, bezahlt, vorauszahlung
    fr: acompte, acompte versé, déjà payé, déjà réglé, payé
    es: pagado, anticipo, pago a cuenta
    it: acconto, pagato, acconto versato
    nl: aanbetaling, reeds betaald, betaald
    pt: pago, adiantamento, valor pago
    zh: 已付, 预付款, 已付金额
    ja: 前受金, 入金額, 入金済
  discount:
    kind: number
    en: discount, total discount
    de: rabatt, nachlass, abschlag, abschläge, skonto
    fr: remise, rabais, escompte
    es: descuento, dto
    it: sconto
    nl: korting
    pt: desconto, descontos
    zh: 折扣, 优惠
    ja: 値引, 値引き, 割引
  shipping:
    kind: number
    en: shipping, shipping cost, freight, delivery charge, shipping and handling, postage
    de: versand, versandkosten, fracht, porto, zuschläge
    fr: frais de port, port, frais de livraison
    es: envío, gastos de envío, portes
    it: spedizione, spese di spedizione, trasporto
    nl: verzendkosten
    pt: portes, frete
    zh: 运费
    ja: 送料
  carried_sum:
    kind: number
    en: carried forward, brought forward, carry forward, balance carried forward, balance brought forward, carried over, subtotal carried forward, continued
    de: übertrag, vortrag
    fr: report, à reporter, total à reporter, sous-total à reporter
    es: suma y sigue, suma anterior
    it: riporto, a riportare, da riportare
    nl: transport, over te brengen, overdracht, getransporteerd
    pt: a transportar, transporte, transportado
    zh: 承前页, 过次页, 转下页, 接上页, 本页小计
    ja: 繰越, 次頁繰越, 前頁繰越, 次ページへ繰越, 前ページより繰越
  opening_balance:
    kind: number
    en: opening balance, beginning balance, previous balance, starting balance
    de: alter kontostand, anfangssaldo, alter saldo
    fr: ancien solde, solde initial, solde précédent
    es: saldo inicial, saldo anterior
    it: saldo iniziale
    nl: beginsaldo, vorig saldo
    pt: saldo inicial, saldo anterior
    zh: 期初余额
    ja: 前月残高
  closing_balance:
    kind: number
    en: closing balance, ending balance, new balance
    de: neuer kontostand, endsaldo, neuer saldo
    fr: nouveau solde, solde final
    es: saldo final
    it: saldo finale
    nl: eindsaldo, nieuw saldo
    pt: saldo final
    zh: 期末余额
    ja: 当月残高
  tax_rate:
    kind: percentage
    all: "~{tax}"
    en: "{tax} rate"
    de: steuersatz, {tax} satz
    fr: taux de {tax}, taux {tax}
    es: tipo de {tax}, tipo {tax}
    it: aliquota, aliquota {tax}
    nl: "{tax} tarief"
    pt: taxa de {tax}, taxa {tax}
    zh: 税率
    ja: 税率
  currency:
    kind: currency
    names: currency code
    en: currency, amounts in, all amounts in
    de: währung, beträge in
    fr: devise, montants en
    es: moneda, divisa
    it: valuta, divisa
    nl: valuta
    pt: moeda
    zh: 币种, 货币
    ja: 通貨
  iban:
    kind: iban
    all: iban, iban {no}
  bic:
    kind: text
    all: bic, swift, bic/swift, swift/bic, swift code
  tax_id:
    kind: tax_id
    names: vat id, vat number, tax id, tax number
    all: "{tax_id}"
  national_tax_number:
    kind: code
    de: steuer {no}, st {no}
    it: codice fiscale, cf
  customer_tax_id:
    kind: tax_id
    all: "{your} {tax_id}, {customer} {tax_id}, {tax_id} {customer}, {tax_id} {of} {customer}"
    de: "{tax_id} des kunden, {tax_id} des empfängers"
  company_number:
    kind: code
    en: company {no}, registration {no}, company reg {no}
    de: hrb, handelsregister, gln
    fr: siret, siren, rcs
    it: rea
    nl: kvk, kvk {no}
  email:
    kind: email
    all: email, mail
    en: email address
    fr: courriel
    es: correo, correo electrónico
    zh: 邮箱, 电子邮件
    ja: メール
  phone:
    kind: phone
    all: tel
    en: phone, telephone, phone {no}, mobile
    de: telefon, fon
    fr: téléphone
    es: teléfono
    it: telefono
    nl: telefoon
    pt: telefone
    zh: 电话
    ja: 電話, 電話番号
  fax:
    kind: phone
    all: fax, telefax
  page:
    kind: text
    en: page
    de: seite
    es: página, pág
    it: pagina

# These head the columns of a table of items.
columns:
  description:
    names: name, title, label, text
    en: description, item, items, product, service, services, details, particulars, item description, ~article, ~name
    de: beschreibung, bezeichnung, leistungsbeschreibung, produktbeschreibung, artikelbeschreibung, artikelbezeichnung, leistung, produkt, ~artikel, ~text, ~position
    fr: description, désignation, libellé, produit, prestation, ~article
    es: descripción, concepto, producto, detalle, servicio, ~artículo
    it: descrizione, prodotto, servizio, ~articolo, ~voce
    nl: omschrijving, beschrijving, product, dienst, ~artikel
    pt: descrição, designação, produto, serviço, discriminação, ~artigo
    zh: 项目名称, 品名, 名称, 商品名称, 描述, 货物或应税劳务名称, 说明, ~项目, ~商品, ~項目
    ja: 品名, 品目, 摘要, 内容, 商品名, ~項目, ~明細
  code:
    names: sku, product code, item code, article number
    en: code, sku, item {no}, item code, part {no}, product code, ref
    de: art {no}, artikel {no}
    fr: réf, référence, code, code article
    es: código, referencia, ref
    it: codice, cod, codice articolo
    nl: artikel {no}, code
    pt: código, referência, ref
    zh: 编码, 型号, 规格型号
    ja: 品番, 型番, 商品コード
  position:
    all: "{no}, pos"
    en: line
    zh: 序号
  quantity:
    en: quantity, qty, ~hours, ~hrs, ~units, ~count
    de: menge, anzahl, anz, ~stunden, ~stück, ~stk
    fr: quantité, qté, qt, ~heures, ~nombre
    es: cantidad, cant, ~unidades, ~uds, ~udes, ~horas
    it: quantità, q tà, qta, ~ore
    nl: aantal, hoeveelheid, ~uren
    pt: quantidade, qtd, qtde, quant, qt
    zh: 数量, 數量
    ja: 数量
  unit:
    en: unit, uom, um
    de: einheit, me, mengeneinheit
    fr: unité
    es: unidad
    it: unità, um
    nl: eenheid
    pt: unidade, un, unid
    zh: 单位
    ja: 単位
  unit_price:
    en: unit price, price per unit, price per item, unit cost, price each, each, ~price, ~rate, ~cost
    de: einzelpreis, e-preis, stückpreis, preis/einheit, preis je einheit, ~preis, ~nettopreis, ~bruttopreis, ~stundensatz
    fr: "prix unitaire, prix unit, pu, prix unitaire {net}, prix unit {net}, pu {net}, ~prix, ~tarif"
    es: precio unitario, precio unit, p unitario, p unit, precio/ud, valor unitario, ~precio
    it: prezzo unitario, prezzo unit, importo unitario, ~prezzo
    nl: prijs per stuk, stukprijs, stuksprijs, eenheidsprijs, prijs per eenheid, ~prijs, ~tarief
    pt: preço unitário, preço unit, valor unitário, valor unit, v unit, p unit, pr unit, ~preço
    zh: 单价, 單價
    ja: 単価
  amount:
    all: "{sum}, {sum} {net}, {net} {sum}, {sum} {without} {tax}, ~{sum} {gross}, ~{sum} {with} {tax}, ~{net}"
    en: line total, extended price, ext price
    de: g-preis, positionsbetrag, entgelt
    fr: "~prix {net}"
    es: importes
    nl: totaalprijs, regeltotaal
    it: prezzo totale
  tax:
    names: tax rate, vat rate
    all: "{tax}, {tax} {sum}, {sum} {tax}"
    en: "{tax} rate"
    de: steuersatz
    it: aliquota
    pt: taxa
    zh: 税率
    ja: 税率
  discount:
    en: discount, disc, discount amount
    de: rabatt
    fr: remise
    es: descuento, dto
    it: sconto
    nl: korting
    pt: desconto, desc
    zh: 折扣
    ja: 値引
  date:
    all: "{date}"
  debit:
    en: debit, debits, withdrawal, withdrawals, paid out, money out
    de: soll, belastung
    fr: débit
    es: cargo, debe
    it: dare, uscite
    nl: af
    pt: débito
    zh: 支出
    ja: 出金
  credit:
    en: credit, credits, deposit, deposits, paid in, money in
    de: haben, gutschrift
    fr: crédit
    es: abono, haber
    it: avere, entrate
    nl: bij
    pt: crédito
    zh: 收入
    ja: 入金
  balance:
    all: saldo
    en: balance
    fr: solde
    zh: 余额
    ja: 残高

words:
  # These may stand between a label and its value, as in "due on" and "VAT at 20%".
  connectives: of, is, on, at, in, for, by, the, dated, von, vom, am, zum, auf, aus, bis, de, du, le, sur, à, au, en, del, el, al, a, sobre, il, su, di, van, d, op, over, em, do, da, 为, 対象
  # A company's name ends in one of these, or in Chinese and Japanese has one.
  legal_forms: ltd, limited, llc, llp, inc, corp, corporation, co, company, plc, gmbh, ag, kg, ug, ohg, gbr, e k, e v, se, mbh, sarl, sas, sasu, sa, eurl, sl, slu, srl, srls, spa, snc, bv, nv, vof, lda, ltda, eireli, unipessoal, 有限公司, 公司, 株式会社, 有限会社, 合同会社
  # These follow the name of whoever a Japanese document is addressed to.
  honorifics: 御中, 様, 殿
  # These stand alone on the line above a name.
  salutations: herr, herrn, frau, firma, mr, mrs, ms, monsieur, madame
  # After one of these, a label is about another document, as in "Original invoice date".
  other_document: original, previous, prior, last, related, ursprüngliche, ursprünglicher, vorherige, letzte, zu, zur, précédente, ancienne, anterior, precedente, vorige, oorspronkelijke, 原, 前回
  negations: not, no, non, never, nicht, kein, keine, pas, niet, geen, não, 未, 不
  # A description with one of these may give a known name another meaning.
  qualifiers: not, before, excluding, without, except, first, last, previous, original, instead
  # An object with such a name only groups a document's own fields, as in `totals.tax`.
  groups: invoice, document, header, details, detail, info, information, data, metadata, meta, general, summary, totals, total, amounts, sums, dates, payment, bank, banking, account, statement, receipt
  # A list with such a name has a document's main table.
  item_lists: items, item, lines, line, rows, entries, positions, products, goods, services, articles, charges, fees, invoice, order, details, transactions, positionen, posten, buchungen, lignes, líneas, conceptos, righe, regels, itens, linhas, 明細, 明细
  # One of these after an amount changes it in a way that differs from place to place.
  modifiers: k, m, mm, mn, b, bn, mio, mrd, tsd, teur, thousand, od, dr
  "yes": "yes, true, ja, oui, sí, sim, 是, はい"
  "no": "no, false, nein, non, nee, não, 否, いいえ"
